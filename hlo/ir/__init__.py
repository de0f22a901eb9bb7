"""A module as a graph that can be rewritten and run a slice at a time."""
