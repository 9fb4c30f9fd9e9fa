"""Public traces of times, lengths and hashes, which hold no text."""
