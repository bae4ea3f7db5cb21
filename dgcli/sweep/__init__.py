"""Job lists and executors."""
