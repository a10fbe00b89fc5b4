"""The part of the `hashes` sanitizer that runs in the training process."""
