"""Finds a decoder's blocks in a graph, and the role of each argument."""
