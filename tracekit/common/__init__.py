"""What any part may use: errors, limits, units, outputs, the terminal, secrets and child processes."""
