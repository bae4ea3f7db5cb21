"""`dgcli doctor`."""

from dgcli.cli import options
from dgcli.cli.output import print_json, print_line, print_table, suggest


def command(as_json: options.Json = False) -> None:
    """Check the device, Java, the caches and the disk, and say how to mend each problem.

    \b
    dgcli doctor
    """
    from dgcli.upkeep import examine

    findings = examine()
    if as_json:
        print_json([vars(finding) for finding in findings])
    else:
        print_table(["", "Found"], [[finding.subject, finding.state] for finding in findings])
        mends = [f"{finding.subject}: {finding.mend}" for finding in findings if finding.mend]
        print_line("\n".join(mends) or "No problems found.")
    suggest("dgcli demo")
