"""One part of the full check, as a program: MODULE:FUNCTION DEVICE DEADLINE. It adds its findings to a file."""

import json
import pkgutil
import sys
from pathlib import Path

from dgcli.core.errors import DgcliError
from dgcli.core.log import keep_to_console
from dgcli.core.process import keep_freed_memory

FINDINGS = "findings.jsonl"


def main(function: str, device: str, deadline: str) -> None:
    keep_to_console()
    if not function.startswith("dgcli.doctor.memory"):  # where one run's memory would count towards the next
        keep_freed_memory()
    try:
        for finding in pkgutil.resolve_name(function)(device, float(deadline)):
            with Path(FINDINGS).open("a", encoding="utf-8") as file:
                print(json.dumps(vars(finding)), file=file)
    except DgcliError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
