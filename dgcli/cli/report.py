"""`dgcli report`: tables and plots of finished runs."""

import sys
from collections import Counter
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dgcli.cli.options import Json
from dgcli.cli.output import results, suggest
from dgcli.core.errors import UserError
from dgcli.core.files import write_text
from dgcli.core.log import say, warn
from dgcli.core.messages import counted
from dgcli.core.ownership import writing_outputs
from dgcli.core.shell import shell_command
from dgcli.core.tables import printable_lines

if TYPE_CHECKING:
    from dgcli.report.load.entries import Problem

_DEFAULT_PAGE = Path("report.html")


def command(
    folders: Annotated[
        list[Path] | None,
        typer.Argument(help="Folders of dgcli or DomainBed runs. By default, all of runs/."),
    ] = None,
    selection: Annotated[
        str, typer.Option(help="The model selection rule: training-domain, leave-one-out or oracle.")
    ] = "training-domain",
    format_name: Annotated[
        str | None,
        typer.Option(
            "--format",
            help="The format: terminal, markdown, latex (a document), booktabs (tables for a paper), csv, json or "
            "html. By default, that of --out's extension, or else terminal.",
        ),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Write the report to this file.")] = None,
    baseline: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The method or row label for significance tests. By default, erm."),
    ] = None,
    metric: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Tabulate and test in accuracy, balanced-accuracy, macro-f1 or auroc, with the worst domain. By "
            "default, the dataset's official metric.",
        ),
    ] = None,
    row: Annotated[
        list[str] | None,
        typer.Option(metavar="LABEL[=NAME]", help="Show this row or method, under any new name; repeat, in order."),
    ] = None,
    caption: Annotated[str | None, typer.Option(help="booktabs: the first table's caption, as plain text.")] = None,
    label: Annotated[str | None, typer.Option(help="booktabs: the first table's label, such as tab:main.")] = None,
    plots: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write each plot here as PDF, with its numbers as CSV.")
    ] = None,
    details: Annotated[
        bool, typer.Option("--details", help="Also print the run selected for each cell, and every run with a problem.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Apply a model selection rule to runs, and tabulate the results.

    dgcli report
    dgcli report --out report.html
    dgcli report runs/my-sweep --selection oracle --format latex
    dgcli report --baseline coral --format booktabs --out table.tex --plots figures
    dgcli report --metric balanced-accuracy --row erm --row ridg=Ours --label tab:main --out table.tex
    dgcli report ~/DomainBed/sweep_output --details
    """
    from dgcli.report.analysis.tables import build_report
    from dgcli.report.render.formats import check_destination, format_for, render_report
    from dgcli.report.render.layout import headline
    from dgcli.report.render.text_formats import print_report

    folders = folders or []
    if as_json and not format_name and not out:
        format_name = "json"
    if (caption or label) and not format_name and (not out or out.suffix.lower() == ".tex"):
        format_name = "booktabs"
    format_name = format_for(format_name, out)
    if out is None and format_name == "html" and results.is_terminal:
        out = _DEFAULT_PAGE
    if out is not None:
        check_destination(out)
    elif as_json and format_name != "json":
        raise UserError(f"--json and --format {format_name} would both print. Add --out FILE, or drop one of them.")
    if plots is not None and plots.exists() and not plots.is_dir():
        raise UserError(f"--plots {plots} is a file. Name a folder, such as figures.")

    report = build_report(folders, selection, baseline, metric=metric, rows=row or ())
    render = partial(render_report, report, format_name, details=details, caption=caption, label=label)
    say(headline(report))
    if plots is not None:
        from dgcli.report.render.plot_folder import write_plots

        count = write_plots(report, plots)
        say(f"Wrote {counted(count, 'plot')} to {plots}, as PDF and CSV")
    if out is not None:
        with writing_outputs([out]):
            write_text(out, render())
        say(f"Wrote {out}")
    elif format_name == "terminal" and not (caption or label):
        print_report(report, results, details=details)
    elif not as_json:
        _print_document(render())
    if as_json:
        _print_document(render_report(report, "json"))
    _warn_of_problems(report.problems)
    flags = [("--baseline", baseline), ("--metric", metric), *(("--row", wanted) for wanted in row or ())]
    suggest(_next_command(folders, report.selection, flags, format_name))


def _print_document(text: str) -> None:
    """Prints a document. When it is redirected it is UTF-8 whatever the locale, as it would be in a file."""
    if hasattr(sys.stdout, "buffer") and not results.is_terminal:
        sys.stdout.buffer.write(text.encode("utf-8", "backslashreplace"))
    else:
        sys.stdout.write(printable_lines(text) if results.is_terminal else text)
    sys.stdout.flush()


def _warn_of_problems(problems: list["Problem"]) -> None:
    """Counts the problems on standard error, because a CSV file has no place for them and a long report hides them."""
    damaged = [problem for problem in problems if problem.kind == "damaged"]
    if damaged:
        warn(f"This report LEAVES OUT what could not be read. {damaged[0].message}")
    if problems:
        counts = Counter(problem.kind for problem in problems)
        listed = ", ".join(f"{count:,} {kind}" for kind, count in counts.items())
        warn(f"Runs that need attention: {listed}.")


def _next_command(folders: list[Path], selection: str, flags: list[tuple[str, str | None]], format_name: str) -> str:
    """Returns the command for the same report as a page, or with its details if it was a page already."""
    words = ["dgcli", "report", *map(str, folders)]
    if selection != "training-domain":
        words += ["--selection", selection]
    for flag, value in flags:
        words += [flag, value] if value else []
    words += ["--details"] if format_name == "html" else ["--out", str(_DEFAULT_PAGE)]
    return shell_command(words)
