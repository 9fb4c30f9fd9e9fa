"""What the formats share: reading files and tables, and making a trace's rows of them."""
