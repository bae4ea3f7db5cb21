"""The style models that turn photos into the other domains of CUB-DG.

A network is a module that takes a float32 batch of RGB levels (0 to 255) whose sides are multiples of its `multiple`,
and returns the same. Its convolutions may be cast to another type; what comes before and after them stays in float32.
`rearrange()` makes it cheaper for a CPU, and changes its output only by rounding. `strokes` has no network.
"""
