"""Servers and traces with a known truth, in virtual time. The tests and the benchmarks both use them."""
