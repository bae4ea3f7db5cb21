"""`--row`: choosing, ordering and naming the rows of a report."""

from collections.abc import Sequence

from dgcli.core.names import choose, find
from dgcli.report.analysis.rows import Row
from dgcli.report.values import unique


def choose_rows(rows: Sequence[Row], requests: Sequence[str]) -> dict[Row, str | None]:
    """Returns the rows that were asked for, in that order within each dataset, each with any new name.

    Args:
        requests: Each is a row's label, or a method's name for all of its rows, and may end in `=NEW NAME`.
    """
    known = unique([*(row.label for row in rows), *(row.setup.algorithm for row in rows)])
    chosen: dict[Row, str | None] = {}
    for request in requests:
        for wanted, name in _parse(request, known):
            labelled = [row for row in rows if row.label == wanted]
            for row in labelled or [row for row in rows if row.setup.algorithm == wanted]:
                chosen.setdefault(row, name)
    return dict(sorted(chosen.items(), key=lambda pair: pair[0].setup.data.name))


def _parse(request: str, known: list[str]) -> list[tuple[str, str | None]]:
    """Returns the labels or methods in a request, with their new names. A label may itself hold `=` and commas."""
    ends = [len(request), *(position for position, character in enumerate(request) if character == "=")]
    for end in ends:
        wanted = find(request[:end].strip(), known)
        if wanted:
            return [(wanted, request[end + 1 :].strip() or None)]
    if "," in request and "(" not in request:
        return [pair for part in request.split(",") if part.strip() for pair in _parse(part, known)]
    return [(choose(request.strip(), known, "--row"), None)]
