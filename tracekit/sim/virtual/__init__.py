"""Replays a trace against engines in virtual time."""
