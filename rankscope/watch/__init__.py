"""The watcher: a process beside the ranks that gives the verdict while the job still runs."""
