"""Operators that make, convert, move or select elements."""
