"""The full check as a short Markdown page."""

import platform
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from dgcli.doctor.finding import Outcome
from dgcli.doctor.wheels import gpus_of_driver

_LIBRARIES = ("dgcli", "timm", "transformers", "numpy", "pillow")


def heading(device: str) -> list[str]:
    gpus = [f"{gpu.name} (compute capability {gpu.capability}, driver {gpu.driver})" for gpu in gpus_of_driver()]
    facts = [platform.platform(), *dict.fromkeys(gpus), *(f"{name} {_version(name)}" for name in _LIBRARIES)]
    return [f"# dgcli doctor --full --device {device}", "", "; ".join(facts)]


def _version(library: str) -> str:
    try:
        return version(library)
    except PackageNotFoundError:
        return "not installed"


def render(top: Sequence[str], outcomes: Sequence[Outcome], not_run: Sequence[str]) -> str:
    troubled = [outcome.name for outcome in outcomes if outcome.has_problems]
    verdict = f"Problems in: {', '.join(troubled)}." if troubled else "No problems found."
    lines = [*top, "", verdict + (f" Not run: {', '.join(not_run)}." if not_run else "")]
    for outcome in outcomes:
        lines += ["", f"## {outcome.name} ({outcome.seconds:.0f} s)", ""]
        for finding in outcome.findings:
            problem = f" **{finding.fix}**" if finding.fix else ""
            lines.append(" ".join(f"- {finding.subject}: {finding.state}{problem}".split()))
        if outcome.has_problems and outcome.log:
            lines += ["", "Its last output:", "", *(f"    {line}" for line in outcome.log.splitlines())]
    page, home = "\n".join(lines) + "\n", Path.home()
    return page.replace(str(home), "~") if home.name else page  # it is meant to be published
