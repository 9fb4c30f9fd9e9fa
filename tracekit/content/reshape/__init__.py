"""Cuts, merges and copies traces."""
