"""Edits that change what a model takes or returns."""
