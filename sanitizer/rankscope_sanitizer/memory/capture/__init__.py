"""The part of the memory checks that runs in the training process."""
