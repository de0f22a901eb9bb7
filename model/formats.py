"""Moved to model.weights.formats."""

from model.weights.formats import FORMATS

__all__ = ["FORMATS"]
