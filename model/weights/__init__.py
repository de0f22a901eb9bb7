"""Weights as numbers: their formats, their packing for the kernels, and their placement on devices."""
