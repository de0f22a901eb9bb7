"""Runs any module as it is."""
