"""Learns a twin from the steps of runs."""
