"""What every reader needs to find, open and decode its files."""
