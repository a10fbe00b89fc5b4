"""Starts a job with recording on, and sees it to its end."""
