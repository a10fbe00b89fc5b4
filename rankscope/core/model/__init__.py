"""The model of a run, which readers fill and analyzers read."""
