"""Linear layers and paged attention: one interface, a plain XLA version, and a tuned one for each platform."""
