"""Each analyzer is a pure function from a `Run` to findings."""
