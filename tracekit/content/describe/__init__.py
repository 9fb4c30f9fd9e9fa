"""A trace in figures, as `inspect` gives them."""
