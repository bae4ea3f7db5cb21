"""The operators that have no kernel on Apple's MPS, by the table from which PyTorch is built.

`python -m tests.devices.mps_operators TABLE` rewrites mps_late.txt from the native_functions.yaml of the oldest
PyTorch that dgcli supports. Every wheel has that file in torchgen/packaged/ATen/native.
"""

import sys
from functools import cache
from pathlib import Path

import torchgen
import yaml

_INSTALLED = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
_LATE = Path(__file__).with_name("mps_late.txt")


def _lacking(table):
    entries = yaml.load(table.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    by_name = {entry["func"].partition("(")[0]: entry for entry in entries}

    def lacks(entry):
        tables = [own.get("dispatch", {}) for own in (entry, by_name.get(entry.get("structured_delegate"), {}))]
        keys = {key.strip() for own in tables for listed in own for key in listed.split(",")}
        return bool(keys & {"CPU", "CUDA"}) and not any(key == "MPS" or key.startswith("Composite") for key in keys)

    return {name for name, entry in by_name.items() if lacks(entry)}


@cache
def lacking():
    """In the installed PyTorch or the oldest supported one, named as in `index_copy.out`."""
    return _lacking(_INSTALLED) | set(_LATE.read_text(encoding="utf-8").split())


if __name__ == "__main__":
    _LATE.write_text("\n".join(sorted(_lacking(Path(sys.argv[1])) - _lacking(_INSTALLED))) + "\n", encoding="utf-8")
