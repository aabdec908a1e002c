"""Turns a decoder into one step of generation, with a cache of fixed capacity and the choice of token inside."""
