"""The run folder and its typed records. No torch here."""
