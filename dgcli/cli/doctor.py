"""`dgcli doctor`."""

from dgcli.cli import options
from dgcli.cli.output import print_json, print_line, print_table, suggest


def command(as_json: options.Json = False) -> None:
    """Check the device, Java, the caches and the disk, and say how to fix each problem.

    \b
    dgcli doctor
    """
    from dgcli.doctor import examine

    findings = examine()
    if as_json:
        print_json([{**vars(finding), "mend": finding.fix} for finding in findings])  # `mend` is the released key
    else:
        print_table(["", "Found"], [[finding.subject, finding.state] for finding in findings])
        fixes = [f"{finding.subject}: {finding.fix}" for finding in findings if finding.fix]
        print_line("\n".join(fixes) or "No problems found.")
    suggest("dgcli demo")
