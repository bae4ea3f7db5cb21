"""One file per method, with its hyper-parameters and search space."""
