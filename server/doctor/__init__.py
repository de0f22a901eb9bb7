"""`hloserve doctor`: finds out whether this machine runs hloserve correctly, and how fast."""
