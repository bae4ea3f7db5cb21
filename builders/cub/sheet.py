"""The contact sheet: a few birds in every domain, to judge the styles by eye."""

from PIL import Image, ImageDraw, ImageOps

from dgcli.core.files import remove_partials, replacing
from dgcli.core.log import say
from dgcli.dataset.images import open_rgb
from dgcli.dataset.manifest import Dataset

SHEET = "contact-sheet.png"

_COLUMNS = 6
_LARGEST_TILE = 224
_GAP = 6
_MARGIN = 76


def write_sheet(dataset: Dataset) -> None:
    """One row per domain; the columns are spread evenly over the birds, and so over the classes."""
    birds = len(dataset.samples) // len(dataset.domains)
    shown = sorted({birds * (2 * column + 1) // (2 * _COLUMNS) for column in range(_COLUMNS)})
    rows = [
        [open_rgb(dataset.image_path(domain * birds + bird), dataset.decoding) for bird in shown]
        for domain in range(len(dataset.domains))
    ]
    tile = min(_LARGEST_TILE, max(min(image.size) for image in rows[0]))
    step = tile + _GAP
    sheet = Image.new("RGB", (_MARGIN + step * len(shown), _GAP + step * len(rows)), "white")
    for row, (domain, images) in enumerate(zip(dataset.domains, rows, strict=True)):
        top = _GAP + row * step
        ImageDraw.Draw(sheet).text((_GAP, top + tile // 2), domain, fill="black", anchor="lm", font_size=16)
        for column, image in enumerate(images):
            sheet.paste(ImageOps.pad(image, (tile, tile), color="white"), (_MARGIN + column * step, top))
    remove_partials(dataset.folder, SHEET)
    with replacing(dataset.folder / SHEET) as scratch:
        sheet.save(scratch, "PNG")
    say(f"Contact sheet: {dataset.folder / SHEET}")
