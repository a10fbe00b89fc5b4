"""Findings from what the drift checks recorded."""
