"""What a trace's prompts hold: rendering, blocks, anonymizing, cache models and transforms."""
