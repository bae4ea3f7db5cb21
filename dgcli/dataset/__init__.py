"""A prepared dataset as it is stored, and the readers of users' images, tables and captions."""
