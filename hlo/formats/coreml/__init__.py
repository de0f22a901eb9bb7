"""Compiled Core ML programs, converted to StableHLO."""
