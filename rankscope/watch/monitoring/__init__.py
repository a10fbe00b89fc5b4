"""For operators: a command for each finding, and figures for Prometheus."""
