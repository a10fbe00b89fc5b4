"""Two accesses to the same bytes, one of them a write, with no wait between them."""
