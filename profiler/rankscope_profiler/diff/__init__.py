"""What changed between two runs, with noise told from change."""
