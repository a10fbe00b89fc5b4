"""Files, sockets, threads and other resources that a job leaves open."""
