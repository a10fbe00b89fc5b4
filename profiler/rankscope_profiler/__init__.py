"""Operators and GPU kernels: where the time goes."""
