"""What a run is: its request, settings, presets and folder. No torch here."""
