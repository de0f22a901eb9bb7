"""Compares any two modules, and finds the first operation at which they differ."""
