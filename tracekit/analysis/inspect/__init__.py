"""A trace's figures, for people."""
