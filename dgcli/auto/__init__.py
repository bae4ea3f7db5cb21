"""The model search of the preset `auto`, which chooses a run's recipe from the sources alone. Start at `search`."""
