"""What the flags of `prepare cub-dg` ask for, checked before anything is downloaded."""

from builders.options import Options, flag
from builders.styles.models import MODELS, Style
from dgcli.core.errors import UserError
from dgcli.core.names import choose

DEFAULT_MODELS = {"Cartoon": "whitebox", "Art": "cyclegan", "Paint": "wct"}

_SMALLEST_SIZE = 32
_REBUILD_ONLY = ("captions", "weights", "art", "paint", "cartoon", "art_style", "paint_style", "cartoon_style")


def check_values(options: Options) -> None:
    if options.size is not None and options.size < _SMALLEST_SIZE:
        raise UserError(f"--size {options.size} is too small: use {_SMALLEST_SIZE} pixels or more.")
    if options.classes is not None and options.classes < 2:
        raise UserError(f"--classes {options.classes} leaves nothing to tell apart: use 2 or more.")


def refuse_rebuild_flags(options: Options) -> None:
    if given := [flag(field) for field in _REBUILD_ONLY if getattr(options, field) is not None]:
        raise UserError(f"The authors' release has its own images and captions. Leave out {', '.join(given)}.")


def choose_styles(options: Options) -> dict[str, Style]:
    styles: dict[str, Style] = {}
    for domain, default in DEFAULT_MODELS.items():
        field = domain.lower()
        model = choose(getattr(options, field) or default, MODELS, f"--{field} model")
        painting = getattr(options, f"{field}_style")
        if painting and model != "wct":
            raise UserError(f"--{field}-style is a painting for WCT, and {domain} uses {model}. Add --{field} wct.")
        if painting and not painting.is_file():
            raise UserError(f"--{field}-style {painting} is not a file. Give the picture of a painting.")
        styles[domain] = Style(model, painting)
    refuse_identical(styles)
    return styles


def refuse_identical(styles: dict[str, Style] | dict[str, dict[str, str]]) -> None:
    """Two domains made alike would put the target domain among the sources."""
    domains, values = list(styles), list(styles.values())
    for domain, style in styles.items():
        if (first := domains[values.index(style)]) != domain:
            changed = (domain if first == "Paint" else first).lower()
            raise UserError(
                f"{first} and {domain} would be the same pictures. Give one of them a painting of its own, "
                f"as in --{changed} wct --{changed}-style FILE."
            )


def departures(styles: dict[str, Style]) -> list[str]:
    """The domains that are not made in the default way, in a few words each."""
    return [
        f"{domain} after another painting"
        if style.model == DEFAULT_MODELS[domain]
        else f"{domain} by {MODELS[style.model]}"
        for domain, style in styles.items()
        if style != Style(DEFAULT_MODELS[domain])
    ]
