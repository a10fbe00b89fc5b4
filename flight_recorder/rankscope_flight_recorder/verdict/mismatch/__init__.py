"""Finds where the ranks stopped issuing the same collectives."""
