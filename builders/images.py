"""Decoding an image file to RGB."""

from pathlib import Path

from PIL import Image

from builders.manifest import Decoding

EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")


def open_rgb(path: Path, decoding: Decoding = "faithful") -> Image.Image:
    with Image.open(path) as image:
        return image.convert("RGB")
