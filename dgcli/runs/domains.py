"""Which domains a request trains on, and which it holds out."""

from builders.base.errors import UserError
from builders.base.names import choose, find
from builders.manifest import Dataset
from dgcli.runs.request import Request


def choose_domains(request: Request, dataset: Dataset) -> tuple[list[str], list[str]]:
    """The sources and the targets, each in the dataset's order."""
    if dataset.protocol == "wilds":
        if request.sources or request.targets not in ((), ("test",)):
            raise UserError(f"{dataset.name} has official splits. Leave out --source and --target.")
        return [], ["test"]
    deploying = [name.lower() for name in request.targets] == ["none"] and not find("none", dataset.domains)
    sources = _named(request.sources, dataset)
    targets = [] if deploying else _named(request.targets, dataset)
    if both := [name for name in sources if name in targets]:
        raise UserError(f"{both[0]!r} is both a source and a target. A target must stay unseen: drop it from one.")
    if not targets and not deploying:
        others = [name for name in dataset.domains if name not in sources]
        targets = others if sources else others[1:][-1:]
    sources = sources or [name for name in dataset.domains if name not in targets]
    if not sources:
        raise UserError(
            f"Holding out {', '.join(targets)} leaves nothing to train on. Use --target none to train on all."
        )
    return sources, targets


def _named(names: tuple[str, ...], dataset: Dataset) -> list[str]:
    chosen = {choose(name, dataset.domains, f"domain of {dataset.name}") for name in names}
    return [name for name in dataset.domains if name in chosen]
