"""Picks the few ranks of a large job whose dumps the verdict needs."""
