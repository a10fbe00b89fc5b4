"""The part of rankscope that lives inside the training process."""
