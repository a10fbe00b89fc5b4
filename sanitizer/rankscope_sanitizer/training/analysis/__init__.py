"""Findings from the values of each step."""
