"""Lossless conversion between files, protos and the graph in memory."""
