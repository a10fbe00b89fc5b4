"""What the other packages share: the model of a run, the dump format, the recording session."""
