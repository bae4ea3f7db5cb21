"""Backbones, the classifier around them, and the text models."""
