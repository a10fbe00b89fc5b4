"""Who holds memory, and whether it grows."""
