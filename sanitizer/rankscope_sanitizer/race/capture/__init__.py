"""The part of the race checks that runs in the training process."""
