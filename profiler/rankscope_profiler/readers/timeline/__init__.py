"""What the readers of other profilers' traces share."""
