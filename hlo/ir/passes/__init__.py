"""Rewrites that bring a module to a plain form. Each takes a graph and gives an equal one, with the same lines."""
