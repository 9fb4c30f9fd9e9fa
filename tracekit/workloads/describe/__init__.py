"""Writes the workload file that describes a trace, and checks it against that trace."""
