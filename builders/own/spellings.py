"""Cleans the names in a table: words like `NA` for a missing value, and several spellings of one name."""

from collections import Counter, defaultdict

from builders.own.rows import Row
from dgcli.core.log import say, warn
from dgcli.core.messages import counted, first_few
from dgcli.core.shell import quote
from dgcli.dataset.labels import MISSING, normalized, placeholder_classes, whole_number


def handle_missing_values(rows: list[Row], literal: set[str]) -> list[Row]:
    """Drops the rows whose label is blank or a word like `NA`, and blanks such groups.

    Such a word is a real name if --literal says so. It is also a real class if its images lie in a folder of that name.
    """
    real_classes = {row.label for row in rows if row.label in MISSING and row.label == row.folder_name()}
    placeholders = placeholder_classes({row.label for row in rows} - MISSING - {""})
    missing = (MISSING | placeholders) - literal - real_classes
    unlabelled = [row for row in rows if not row.label or row.label in missing]
    if unlabelled:
        words = sorted({row.label for row in unlabelled} - {""})
        hint = _literal_hint(words[0]) if words else ""
        warn(
            f"Left out {counted(len(unlabelled), 'image')} whose label is missing ({first_few(words) or 'blank'}), "
            f"the first in {unlabelled[0].location}. {hint}"
        )
    _normalize_groups(rows, literal)
    suspect_domains = {row.domain for row in rows} & missing
    if suspect_domains:
        warn(
            f"Taking {first_few(suspect_domains)} as the name of a domain. If it is a missing value, remove those rows."
        )
    return [row for row in rows if row.label and row.label not in missing]


def _normalize_groups(rows: list[Row], literal: set[str]) -> None:
    """Blanks the groups that are missing values, and folds the case of the others."""
    missing = (MISSING | {"None"}) - literal
    ungrouped = Counter(row.group for row in rows if row.group in missing)
    if ungrouped:
        warn(
            f"The group of {counted(ungrouped.total(), 'image')} is missing ({first_few(ungrouped)}), so each stands "
            f"alone. {_literal_hint(min(ungrouped))}"
        )
    for row in rows:
        row.group = "" if row.group in missing else row.group.casefold()


def _literal_hint(word: str) -> str:
    return f"If that is a real name, add --literal {quote(word)}."


def merge_spellings(rows: list[Row], literal: set[str]) -> None:
    """Gives each label and each group one spelling, except those that --literal names."""
    for column in ("label", "group"):
        _merge_number_spellings(rows, column, literal)
    _merge_typing_slips(rows, literal)


def _merge_number_spellings(rows: list[Row], column: str, literal: set[str]) -> None:
    """Merges `1`, `1.0` and `01` in a column, unless --literal names one of them or several have their own folders."""
    values = {getattr(row, column) for row in rows}
    spellings_by_number: dict[str, list[str]] = defaultdict(list)
    for value in sorted(values, key=lambda value: (len(value), value)):
        spellings_by_number[whole_number(value)].append(value)
    merges = [names for names in spellings_by_number.values() if len(names) > 1 and literal.isdisjoint(names)]
    if not merges:
        return
    folder_names = {row.folder_name() for row in rows if getattr(row, column) == row.folder_name()}
    merges = [names for names in merges if len(folder_names.intersection(names)) < 2]
    if not merges:
        return
    say(
        f"Taking these as one {column} each: {first_few([' / '.join(names) for names in merges])}. "
        f"If they differ, add --literal {quote(merges[0][1])}."
    )
    replacements: dict[str, str] = {}
    for names in merges:
        chosen = min(folder_names.intersection(names), default=names[0])  # the folder's spelling, or the shortest
        replacements.update(dict.fromkeys(names, chosen))
    for row in rows:
        value = getattr(row, column)
        setattr(row, column, replacements.get(value, value))


def _merge_typing_slips(rows: list[Row], literal: set[str]) -> None:
    """Merges labels like `cat`, `Cat` and `cat.` within a domain into the commonest.

    They stay apart if --literal names one, if several have their own folders, or if they are as short as `Aa` and `AA`.
    """
    counts = Counter((row.domain, row.label) for row in rows)
    spellings: dict[tuple[str, str], list[str]] = defaultdict(list)
    for domain, label in sorted(counts, key=lambda pair: (-counts[pair], len(pair[1]), pair)):
        spellings[domain, normalized(label)].append(label)
    folder_names = {row.label for row in rows if row.label == row.folder_name()}
    replacements = {}
    merges = {}
    for (domain, name), labels in sorted(spellings.items()):
        are_distinct = len(name) <= 2 or literal.intersection(labels) or len(folder_names.intersection(labels)) > 1
        if len(labels) > 1 and not are_distinct:
            replacements.update({(domain, label): labels[0] for label in labels})
            merges[" / ".join(labels)] = labels[1]
    if merges:
        example = quote(next(iter(merges.values())))
        say(f"Taking these as one label each: {first_few(merges)}. If they differ, add --literal {example}.")
        for row in rows:
            row.label = replacements.get((row.domain, row.label), row.label)
