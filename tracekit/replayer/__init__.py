"""Sends a trace to a server on time, and logs what comes back."""
