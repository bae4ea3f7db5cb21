"""From a request to a checked recipe: settings, presets and their resolution. No torch here."""
