"""What is wrong with a dataset, and how far apart its domains are."""
