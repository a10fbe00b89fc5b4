"""Each reader turns one file format into a `Run`."""
