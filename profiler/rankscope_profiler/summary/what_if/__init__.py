"""What the job would gain if its ranks had equal work, and why they do not."""
