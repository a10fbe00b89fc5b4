"""Follows who waits for whom, to the rank that is to blame."""
