"""What the formats share: reading files, and making a trace's rows of them."""
