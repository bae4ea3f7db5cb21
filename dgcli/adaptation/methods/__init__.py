"""The ways to adapt a model. Each file has an `adapt` that takes the `Evidence`, and changes its model in place."""

LABELS = {
    "auto": "Adapted",
    "tent": "Tent",
    "t3a": "T3A",
    "centring": "Centring",
    "coral": "CORAL-aligned",
    "adabn": "AdaBN",
}
"""By the name that `--method` takes, which is also its file's, the label in tables."""
