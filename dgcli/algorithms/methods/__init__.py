"""One file per method. The registry finds every class here that has a `name`."""
