"""The datasets that a sweep names."""

from dgcli.core.errors import UserError
from dgcli.core.log import warn
from dgcli.core.paths import data_dir
from dgcli.dataset import manifest
from dgcli.dataset.manifest import Dataset
from dgcli.preparing import import_builders


def find_datasets(names: list[str], *, dry_run: bool) -> dict[str, tuple[str, Dataset]]:
    """For each name: what requests call it, which is its own name if that finds it and otherwise its path.

    In a dry run, a published dataset need not be there yet.
    """
    found, problems, outlined = {}, {}, []
    for name in dict.fromkeys(names):
        try:
            folder = manifest.locate(name or None)
        except UserError as error:
            if dry_run and (outline := import_builders("outlines").outline(name)):
                found[name] = (outline.name, outline)
                outlined.append(outline.name)
            else:
                problems[name] = error
        else:
            found[name] = (folder.name if folder.parent == data_dir() else str(folder), manifest.load(folder))
    if problems:
        first, *others = problems
        also = f" Also not prepared: {', '.join(others)}. --dataset runs a part of a sweep." if others else ""
        raise UserError(f"{problems[first]}{also}")
    if outlined:
        warn(
            f"Not prepared yet, so planned from their published layouts: {', '.join(outlined)}. Before the sweep, run "
            f"`dgcli prepare {outlined[0]}`{' and likewise for the others' * (len(outlined) > 1)}."
        )
    return found
