"""Findings from what the race checks recorded."""
