"""`prepare demo`: a small CUB-DG look-alike that is drawn on the spot, and so needs no network."""

from builders.demo.dataset import build

__all__ = ["build"]
