"""The part of the nan checks that runs in the training process."""
