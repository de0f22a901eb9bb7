"""Tunes a module by rewriting its graph. The rewrites know patterns, and never models."""
