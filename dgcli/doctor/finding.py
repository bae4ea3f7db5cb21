"""One line of what `doctor` says."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    subject: str
    state: str
    fix: str | None = None
    """Only a problem has one."""


BUG = "Attach this report to a bug"


@dataclass
class Outcome:
    """What one part of the full check found."""

    name: str
    findings: list[Finding]
    seconds: float
    log: str

    @property
    def has_problems(self) -> bool:
        return any(finding.fix for finding in self.findings)
