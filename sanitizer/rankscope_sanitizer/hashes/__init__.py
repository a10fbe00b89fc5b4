"""Where the values of two runs first differ."""
