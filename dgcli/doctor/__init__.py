"""Checking this installation, and a device."""
