"""Model selection, statistics and published figures."""
