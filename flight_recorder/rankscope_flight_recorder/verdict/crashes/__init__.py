"""Tells the rank that failed from those that it took down."""
