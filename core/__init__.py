"""What every other package shares: the model of a run, the dump format and the recording session."""
