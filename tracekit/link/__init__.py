"""From single calls to conversations, and the journal that holds them while recording."""
