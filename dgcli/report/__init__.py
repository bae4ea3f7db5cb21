"""From runs to tables: model selection, statistics, published figures and pages. No torch here."""
