"""The audit as one page, with the pictures."""

from functools import cache
from pathlib import Path

from dgcli.audit.results import Audit
from dgcli.core.files import write_text
from dgcli.core.pages import jpeg_uri, render_page
from dgcli.dataset.images import open_rgb
from dgcli.dataset.manifest import Dataset

_SIDE = 150
_MOST = {"findings": 100, "copies": 6, "domains": 30}


def write_page(path: Path, dataset: Dataset, audit: Audit) -> None:
    @cache
    def picture(name: str) -> str:
        image = open_rgb(dataset.root / name, dataset.decoding, dataset.scale)
        image.thumbnail((_SIDE, _SIDE))
        return jpeg_uri(image)

    write_text(path, render_page("dgcli.audit", "audit.html", audit=audit, picture=picture, most=_MOST))
