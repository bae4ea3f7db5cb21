"""Plumbing that every layer uses. Only `devices` imports torch."""
