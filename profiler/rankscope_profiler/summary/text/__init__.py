"""Draws summaries and comparisons as text."""
