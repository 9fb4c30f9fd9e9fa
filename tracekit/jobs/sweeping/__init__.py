"""The parts of `sweep`: its folder, and one step."""
