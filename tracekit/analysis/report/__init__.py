"""One run's figures, and their views."""
