"""Puts roots into words. Nothing here decides who is to blame."""
