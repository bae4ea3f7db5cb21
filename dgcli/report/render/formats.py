"""The formats of a report: choosing one, checking where it goes, and rendering it."""

from collections.abc import Callable
from pathlib import Path

from dgcli.core.errors import UserError
from dgcli.core.names import choose
from dgcli.core.ownership import check_outputs
from dgcli.report.analysis.tables import Report
from dgcli.report.render.booktabs import render_booktabs
from dgcli.report.render.data_formats import render_csv, render_json
from dgcli.report.render.latex import render_latex
from dgcli.report.render.page import render_html
from dgcli.report.render.text_formats import render_markdown, render_terminal

_RENDERERS: dict[str, Callable[[Report], str]] = {
    "markdown": render_markdown,
    "latex": render_latex,
    "booktabs": render_booktabs,
    "csv": render_csv,
    "json": render_json,
    "html": render_html,
}
_SUFFIXES = {
    ".txt": "terminal",
    ".md": "markdown",
    ".markdown": "markdown",
    ".tex": "latex",
    ".csv": "csv",
    ".json": "json",
    ".html": "html",
    ".htm": "html",
}
FORMATS = ("terminal", *_RENDERERS)


def format_for(name: str | None, out: Path | None) -> str:
    """Returns the format that was named, or else the one that the file's suffix stands for."""
    if name is not None:
        return choose(name, FORMATS, "format")
    if out is None:
        return "terminal"
    if out.suffix.lower() not in _SUFFIXES:
        raise UserError(f"Cannot tell a format from the name {out}. End it in {', '.join(_SUFFIXES)}, or add --format.")
    return _SUFFIXES[out.suffix.lower()]


def check_destination(out: Path) -> None:
    """Raises `UserError` unless `out` is free, or holds an earlier report that may be replaced."""
    if out.is_dir():
        raise UserError(f"--out {out} is a folder. Name a file, such as {out / 'report.html'}.")
    if out.is_file():
        with out.open("rb") as file:
            start = file.read(64)
        if b'"format": "dgcli-' in start or out.name == "results.jsonl":
            raise UserError(f"--out {out} would replace a file of a run or dataset. Choose another name.")
    check_outputs([out])


def render_report(
    report: Report,
    name: str = "terminal",
    *,
    details: bool = False,
    caption: str | None = None,
    label: str | None = None,
) -> str:
    """Returns the report as text in one of `FORMATS`.

    Args:
        name: The format.
        details: Whether the terminal format lists the winning runs and every problem. Other formats ignore it.
        caption, label: Those of the first table, in the format `booktabs`.
    """
    name = choose(name, FORMATS, "format")
    if name == "booktabs":
        return render_booktabs(report, caption, label)
    if caption or label:
        raise UserError("--caption and --label are for a paper's tables. Add --format booktabs.")
    return render_terminal(report, details=details) if name == "terminal" else _RENDERERS[name](report)
