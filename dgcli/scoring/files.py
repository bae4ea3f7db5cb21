"""Scoring sentences that are kept in files: any caption file, or sentences that only their order tells apart."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dgcli.core.errors import UserError
from dgcli.core.log import say, warn
from dgcli.core.messages import first_few
from dgcli.dataset.captions import Entry, clean_captions, find_captions, read_caption_file
from dgcli.dataset.columns import Reading
from dgcli.dataset.image_names import ImageNames, bare_name, names_image
from dgcli.dataset.sheets import Sheet, read_sheets
from dgcli.dataset.tables import Sought, find_table, is_file_id, texts_in
from dgcli.scoring.metrics import score_sentences

_FORMS = (
    "Give a table of image and caption, COCO's JSON, {id: [sentences]}, or one sentence per line. "
    "--columns path=COLUMN,caption=COLUMN names a table's columns."
)
_TABLES = (".csv", ".tsv", ".xlsx")
_TITLES = ("caption", "sentence", "prediction", "candidate", "reference", "generated", "output")


@dataclass(frozen=True)
class Sentences:
    path: Path
    entries: list[Entry]
    by_position: bool
    """Whether images are known only by their place in the file, counted from 1."""

    def name(self, image: str) -> str:
        return f"line {image}" if self.by_position else f"image {image!r}"


def score_files(
    candidates: Path, references: Sequence[Path], reading: Reading | None = None, *, meteor: bool = True
) -> dict[str, float | None]:
    found, expected = read_pair(candidates, references, reading)
    say(f"Scoring {len(found):,} sentences against {sum(len(expected[image]) for image in found):,} references")
    if unused := len(expected) - len(found):
        warn(f"{unused:,} images have references but no candidate. They take no part in the scores.")
    return score_sentences([found], expected, meteor=meteor)[0]


def read_pair(
    candidates: Path, references: Sequence[Path], reading: Reading | None = None
) -> tuple[dict[str, str], dict[str, list[str]]]:
    """Each image's one candidate, and its references from all the files."""
    found, *files = _read_all([candidates, *references], reading or Reading())
    written: dict[str, list[str]] = {}
    for entry in found.entries:
        written.setdefault(_name(entry), []).extend(entry.texts)
    expected: dict[str, list[str]] = {}
    for file in files:
        _check_alignment(found, file)
        for image, entry in zip(_candidates_for(file, found), file.entries, strict=True):
            if entry.texts:
                expected.setdefault(image, []).extend(entry.texts)
    # A line that is blank in every file is no image.
    chosen = {
        image: _only(sentences, found, image)
        for image, sentences in written.items()
        if sentences or image in expected or not found.by_position
    }
    if lacking := [image for image in chosen if image not in expected]:
        raise UserError(
            f"{len(lacking):,} of the {len(chosen):,} candidates in {candidates} have no sentence in "
            f"{', '.join(map(str, references))}, such as {found.name(lacking[0])}. Add references or remove them."
        )
    if not chosen:
        raise UserError(f"{candidates} holds no sentences. {_FORMS}")
    return chosen, expected


def _read_all(paths: list[Path], reading: Reading) -> list[Sentences]:
    """A file that names its images shows how the others name theirs."""
    sheets = {path: [] if path.is_dir() else read_sheets(path, reading.encoding) for path in paths}
    files = [_read(path, sheets[path], reading, set()) for path in paths]
    if known := {_name(entry) for file in files if not file.by_position for entry in file.entries}:
        files = [_read(file.path, sheets[file.path], reading, known) if file.by_position else file for file in files]
    for file in files:
        if not any(entry.texts for entry in file.entries) and len(file.entries) <= int(file.by_position):
            raise UserError(f"{file.path} holds no sentences. {_FORMS}")
        if sheets[file.path]:
            _check_no_names(file, sheets[file.path][0])
    reading.check_used()
    return files


def _read(path: Path, sheets: list[Sheet], reading: Reading, known: set[str]) -> Sentences:
    if not sheets:
        return Sentences(path, read_caption_file(path, bool, reading).entries, False)
    names = known | _leading_ids(sheets[0])
    if found := find_captions(sheets, lambda name: name in names or _is_file_name(name), reading):
        return Sentences(path, found.entries, False)
    content = sheets[0].content
    is_text = isinstance(content, str) and path.suffix.lower() not in _TABLES
    if isinstance(content, str) and (title := _lines(content)[0].strip()).lower().removesuffix("s") in _TITLES:
        is_text, reading = False, reading if reading.columns else Reading(columns=[f"caption={title}"])
    table = None if is_text else find_table(sheets[0], Sought("caption", reading, names.__contains__, keys=()))
    if table:
        if table.ignored:
            warn(
                f"Matching the rows of {path} by their order. To match by name, add --columns path={table.ignored[0]}."
            )
        rows = [row.captions for row in table.rows]
    elif isinstance(content, str):
        rows = [line.split("\t") for line in _lines(content)]
    elif any(isinstance(value, dict) for value in content):
        raise UserError(f"Found no captions in the records of {path}. {_FORMS}")
    else:
        rows = [texts_in(value, f"{path}, entry {number}") for number, value in enumerate(content, 1)]
    return Sentences(path, [Entry(str(n), clean_captions(row, str(path))) for n, row in enumerate(rows, 1)], True)


def _is_file_name(name: str) -> bool:
    """Not true of a sentence that ends with one."""
    return names_image(name) and name.replace("\\", "/").rpartition("/")[2].count(" ") < 3


def _lines(text: str) -> list[str]:
    """Only the file's own line ending ends a line; any other break stays inside its sentence."""
    ending = "\r" if "\r" in text.rstrip() and "\n" not in text.rstrip() else "\n"
    return text.removesuffix(ending).split(ending)


def _first_cells(sheet: Sheet) -> list[str]:
    """For each filled line, the one word before its first separator or the id before its first space, if any."""
    lines = [line.strip() for line in _lines(sheet.content)] if isinstance(sheet.content, str) else []
    starts = [re.match(r'"?([^\s,;|"]+)"?( *\t| *[;|]|,(?!\d{3})| )|', line) for line in lines if line.strip(",;|\t")]
    return [start[1] if start and start[1] and (start[2] != " " or is_file_id(start[1])) else "" for start in starts]


def _leading_ids(sheet: Sheet) -> set[str]:
    """The ids that most lines start with. In a file of plain sentences, few start with anything like one."""
    cells = _first_cells(sheet)
    ids = [cell for cell in cells if re.search(r"\d", cell)]
    return set(ids) if len(ids) > 1 and 2 * len(ids) > len(cells) else set()


def _check_no_names(file: Sentences, sheet: Sheet) -> None:
    cells, sentences = _first_cells(sheet), [entry.texts for entry in file.entries if entry.texts]
    words = [re.split(r'[\s,;:|"]+', " ".join(texts)) for texts in sentences]
    if 2 * sum(any(map(names_image, line)) for line in words) > len(words) > 1 and any(cells):
        raise UserError(f"Most lines of {file.path} hold an image's name, which must not be scored as words. {_FORMS}")
    if file.by_position and len(cells) > 1 and all(cells) and any(" " in text for texts in sentences for text in texts):
        if file.path.suffix.lower() in _TABLES:
            raise UserError(f"Cannot tell the columns of {file.path}. {_FORMS} If it is plain text, call it .txt.")
        warn(
            f"Scoring the whole of each line of {file.path}. If {first_few(cells, 3)} are names and not words, "
            "add --columns path=1,caption=2."
        )


def _name(entry: Entry) -> str:
    return re.sub(r"^(\d+)\.0$", r"\1", bare_name(entry.name))  # as a data frame writes whole numbers


def _id(entry: Entry) -> str:
    return _name(entry._replace(name=entry.id or entry.name))


def _candidates_for(file: Sentences, found: Sentences) -> list[str]:
    """The candidate that each entry of a reference file belongs to: by file name if both have those, else by id."""
    ids = {_id(entry): _name(entry) for entry in found.entries}
    theirs = list(map(_id, file.entries))
    both_named = all(
        any(names_image(e.name) or e.id not in ("", e.name) for e in side.entries) for side in (file, found)
    )
    if not both_named and not ids.keys().isdisjoint(theirs):
        return [ids.get(key, f"image_id {key}") for key in theirs]
    names = ImageNames(list(dict.fromkeys(map(_name, file.entries))))
    owners: dict[str, str] = {}
    for candidate in dict.fromkeys(map(_name, found.entries)):
        matches = [names.paths[index] for index in names.find(candidate)]
        if len(matches) > 1:
            raise UserError(f"{candidate!r} in {found.path} could be any of {first_few(matches, 3)}. Give its folders.")
        owners |= dict.fromkeys(matches, candidate)
    return [owners.get(_name(entry), _name(entry)) for entry in file.entries]


def _only(sentences: list[str], file: Sentences, image: str) -> str:
    if len(sentences) > 1:
        raise UserError(
            f"{file.path} has {len(sentences)} candidates for {file.name(image)}"
            f"{' (a tab separates sentences)' if file.by_position else ''}. "
            "Keep one for each image. The candidates' file comes first, then the references'."
        )
    return sentences[0] if sentences else ""


def _check_alignment(found: Sentences, expected: Sentences) -> None:
    if found.by_position != expected.by_position:
        plain, named = (found, expected) if found.by_position else (expected, found)
        raise UserError(f"{named.path} names its images and {plain.path} does not. Give ids in both, or in neither.")
    shorter, longer = sorted((found.entries, expected.entries), key=len)
    if found.by_position and any(entry.texts for entry in longer[len(shorter) :]):
        raise UserError(
            f"{found.path} has {len(found.entries):,} lines and {expected.path} has {len(expected.entries):,}. "
            "Each line is one image; put its several references in several files, or on its line with tabs between."
        )
