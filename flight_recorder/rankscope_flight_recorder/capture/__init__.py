"""Each source hooks one thing in the training process."""
