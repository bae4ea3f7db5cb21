"""Sentences, heat maps and rationales."""
