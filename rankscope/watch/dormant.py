"""What is left of a watcher while a process lives on after `profile`: it waits to shrink the dump.

It runs as a bare script, so that it takes almost no memory for however long that is.
"""

import fcntl
import os
import sys

if __name__ == "__main__":
    _, dump, lock = sys.argv
    try:
        with open(dump, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
    finally:
        os.unlink(lock)
    os.execv(sys.executable, [sys.executable, "-m", "rankscope.watch.recovery", dump])
