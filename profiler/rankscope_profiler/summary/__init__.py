"""Where time and memory go: pure functions from a `Run` to typed figures."""
