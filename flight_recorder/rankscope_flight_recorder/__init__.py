"""Collectives, stacks and endings: why a job hung, crashed or waited."""
