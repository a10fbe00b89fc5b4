"""Findings from what the resources checks recorded."""
