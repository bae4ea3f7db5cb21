"""From a folder of images to a checked list of samples."""
