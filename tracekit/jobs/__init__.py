"""The public functions, which put the other parts together."""
