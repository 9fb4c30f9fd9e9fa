"""Many runs side by side: one row for each, and each figure over time."""
