"""Replicas of a parameter that stop being equal, and the line that set them apart."""
