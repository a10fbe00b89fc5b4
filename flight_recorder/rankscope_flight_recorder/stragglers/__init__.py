"""Finds the rank that the others keep waiting for."""
