"""How many images a run looks at beside its steps. The trainer, and whatever estimates its time, share these."""

CALIBRATION_IMAGES = 1500
"""At most, of the training images and again of the validation images."""
HEAD_IMAGES = 256
"""At least, for the linear probe that a head may start as."""
