"""The result of a verification, as JSON, text and a page."""
