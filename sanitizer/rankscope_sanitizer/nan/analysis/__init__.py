"""Findings from what the nan checks recorded."""
