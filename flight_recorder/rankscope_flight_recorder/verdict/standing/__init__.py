"""Where each host and each device stands, and what it waits for."""
