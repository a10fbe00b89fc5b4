"""The part of the drift checks that runs in the training process."""
