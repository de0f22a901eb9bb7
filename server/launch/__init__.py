"""Starts a server: from its settings to its sources, its memory plan, its models and its HTTP listener."""
