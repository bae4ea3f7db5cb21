"""Phrases with a place, learnt from captions alone, and the sentences that are made of them."""
