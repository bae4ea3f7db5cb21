"""Model selection, statistics, tables and pages. No torch here."""
