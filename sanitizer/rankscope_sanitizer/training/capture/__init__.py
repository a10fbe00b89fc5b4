"""The part of the `training` sanitizer that runs in the training process."""
