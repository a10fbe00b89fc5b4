"""Findings from what the memory checks recorded."""
