"""Compares a recognised decoder with the Flax model, with real values, and with another module."""
