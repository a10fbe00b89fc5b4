"""The part of the resources checks that runs in the training process."""
