"""Describes a module without running it."""
