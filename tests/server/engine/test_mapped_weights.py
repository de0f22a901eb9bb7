"""Packed weights that are mapped from the disk cache."""
