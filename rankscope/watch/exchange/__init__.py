"""How the watchers of a job's hosts talk to each other through the job's own store."""
