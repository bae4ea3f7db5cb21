"""The style models that a user can name, the files each needs, and loading one."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image, ImageOps

from builders.styles import weights
from builders.styles.weights import Published
from dgcli.core.errors import UserError
from dgcli.core.files import file_digest
from dgcli.dataset.images import open_rgb

if TYPE_CHECKING:
    from torch import nn

LABELS = {"cyclegan": "CycleGAN", "wct": "WCT", "whitebox": "the white-box cartoonizer"}
"""The networks."""
STROKES = "strokes"
MODELS = {**LABELS, STROKES: "strokes"}
WHITEBOX_LICENCE = "The white-box cartoonizer is by Xinrui Wang, under CC BY-NC-SA 4.0: no commercial use."

_PAINTING_SIDE = 512
_PAINTING_LONGEST = 2048


@dataclass(frozen=True)
class Style:
    model: str
    painting: Path | None = None
    """WCT's painting; Homer's by default."""

    def __str__(self) -> str:
        painting = self.painting.name if self.painting else "Homer's Flower Garden and Bungalow"
        return MODELS[self.model] + (f" after {painting}" if self.model == "wct" else "")

    def needs(self) -> tuple[Published, ...]:
        if self.model == STROKES:
            return ()
        if self.model == "wct":
            return (*weights.WCT_ENCODERS, *weights.WCT_DECODERS, *(() if self.painting else (weights.HOMER,)))
        return (weights.MONET if self.model == "cyclegan" else weights.WHITEBOX,)

    def digests(self, files: Mapping[Published, Path]) -> dict[str, str]:
        """The SHA-256 of every file that decides how this style looks."""
        paths = {"painting" if file == weights.HOMER else file.source.name: files[file] for file in self.needs()}
        if self.painting:
            paths["painting"] = self.painting
        return {name: file_digest(path) for name, path in paths.items()}

    def load(self, files: Mapping[Published, Path]) -> "nn.Module":
        from builders.styles import cyclegan, wct, whitebox

        if self.model == "cyclegan":
            return cyclegan.load(files[weights.MONET])
        if self.model == "whitebox":
            return whitebox.load(files[weights.WHITEBOX])
        painting = read_painting(self.painting or files[weights.HOMER], is_card=not self.painting)
        return wct.load([files[f] for f in weights.WCT_ENCODERS], [files[f] for f in weights.WCT_DECODERS], painting)


def read_painting(path: Path, *, is_card: bool = False) -> Image.Image:
    """A painting at one scale, so that the size of its strokes does not depend on how finely it was scanned."""
    painting = open_rgb(path, "faithful")
    if is_card or file_digest(path) == weights.HOMER.source.sha256:
        if painting.width < weights.HOMER_BOX[2] or painting.height < weights.HOMER_BOX[3]:
            raise UserError(f"{path} is too small to be the published card. For another painting, use --paint-style.")
        painting = painting.crop(weights.HOMER_BOX)
    width, height = (
        min(round(side * _PAINTING_SIDE / min(painting.size)), _PAINTING_LONGEST) for side in painting.size
    )
    return ImageOps.fit(painting, (width, height))
