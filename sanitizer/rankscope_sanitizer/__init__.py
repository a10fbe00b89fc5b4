"""Leaks, NaNs, drifting replicas and races."""
