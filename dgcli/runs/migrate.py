"""Reading what earlier releases stored. This is the only code that knows an older format.

Each function takes the content of a file and returns it in the current format. The files stay as they are.

- Version 1 lacks keys that version 2 added.
- Version 2 has other names for three settings, and digests a method's bytes where version 3 digests its syntax.
  A run's `explain/` has no ledger, and its result no recalls or majority baseline.

A key that was added with a default that suits older files needs nothing here.
"""

import hashlib
import json
import re
import shlex
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import cache
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

from dgcli.algorithms import method_files, methods, registry
from dgcli.algorithms.code import code_digest, digest_of_sources, files_imported, sources_of
from dgcli.config.names import RENAMED, SettingNames
from dgcli.config.run_config import EXECUTION_SETTINGS, SETTINGS
from dgcli.core.files import digest_of, file_digest
from dgcli.core.names import find
from dgcli.core.ownership import LEDGER, record_output
from dgcli.dataset.protocols import PROTOCOLS

Content = dict[str, Any]


def run(content: Content, version: int, file: Path) -> Content:
    """Migrates `run.json`."""
    if version < 2:
        request = content["request"]
        is_pair = len(content["targets"]) == 2 and not request["sources"] and request["track_target"]
        content.setdefault("purpose", "leave-one-out" if is_pair else "result")
        if "code" not in content:
            content["code_recorded"] = False
    if version < 3:
        content["request"]["overrides"] = _renamed(content["request"]["overrides"])
        content["settings"] = _renamed(content["settings"])
        content["overrides"] = _renamed(content["overrides"])
        content["command"] = _renamed_in_command(content["command"])
        if "pilot" in content:
            content["model_search"] = content.pop("pilot")
        if "code" in content:
            content["code"] = _current_code(content, file)
    # Whatever came after the run's release has its default, which is the behaviour of that release.
    defaults = {name: setting.default for name, setting in SETTINGS.items() if name not in EXECUTION_SETTINGS}
    content["settings"] = defaults | content["settings"]
    content["hparams"] = _completed_hparams(content)
    return content


def result(content: Content, version: int, file: Path) -> Content:
    """Migrates `result.json`."""
    if version < 2 and content["status"] == "done":
        record = _read_json(file.with_name("run.json"))
        if "swad" in record.get("algorithm", "").split("+") and not record.get("merged"):
            content["final_average"] = True
    if version < 3 and "piece_size" in content:
        content["micro_batch_size"] = content.pop("piece_size")
    if content["status"] == "done" and "selection_metric" not in content:
        _add_class_scores(content, _read_json(file.with_name("run.json")).get("dataset", {}))
    return content


def _add_class_scores(result: Content, dataset: Content) -> None:
    """Adds the figures that follow from the confusion counts. Without the run's record, classes go by number."""
    tests = result["test"].values()
    names = dict(enumerate(dataset.get("classes", [])))
    for scores in tests:
        sizes: Counter[int] = Counter()
        hits: Counter[int] = Counter()
        for label, predicted, count in scores["confusion"]:
            sizes[label] += count
            hits[label] += count if label == predicted else 0
        scores["majority_baseline"] = max(sizes.values(), default=0) / scores["n"]
        scores["recall"] = {names.get(label, str(label)): hits[label] / size for label, size in sizes.items()}
    result["test_balanced_accuracy"] = fmean(scores["balanced_accuracy"] for scores in tests) if tests else None
    result["majority_baseline"] = fmean(scores["majority_baseline"] for scores in tests) if tests else None
    protocol = PROTOCOLS[dataset.get("protocol", "random")](dataset.get("kind", ""))
    result["selection_metric"] = protocol.metrics[0]


def explanation(content: Content, version: int, file: Path) -> Content:
    """Migrates `explain/summary.json`."""
    if version < 2:
        content = {"sentences": "generator", "class_baseline": None, "swapped": None} | content
    return content


def checkpoint(state: Content) -> Content:
    """Migrates `checkpoint.pt`."""
    if state["version"] < 2:
        state["learner"].setdefault("weighted", {})
    return state


def explanation_folders(folder: Path) -> None:
    """Gives a run's `explain/`, and its folders for single files, the ledger that they lacked before version 3.

    This is the one migration that writes.
    """
    plots = [f"{plot}.{suffix}" for plot in ("tsne", "centres") for suffix in ("png", "pdf", "csv")]
    for inner in (folder, *folder.glob("files-????????")):
        if not (inner / LEDGER).exists():
            for name in ("gallery.html", "captions.json", "summary.json", *plots):
                if (inner / name).is_file():
                    record_output(inner / name, file_digest(inner / name))


def sweep_row(
    sweep: Path,
    planned_jobs: Collection[str],
    overrides: Mapping[str, Any],
    code: Mapping[str, str],
    name_row: Callable[[Mapping[str, Any], Mapping[str, str]], str],
) -> str:
    """Returns the folder of a sweep's row: the one that an earlier release gave it, if any, or else today's.

    Args:
        name_row: Returns the folder's name for some overrides and code digests.
    """
    earlier_names = {current: earlier for earlier, current in RENAMED.items()}
    earlier_overrides = {earlier_names.get(name, name): value for name, value in overrides.items()}
    rows = [name_row(earlier_overrides, code)]
    if code:
        without_code = name_row(earlier_overrides, {})  # as version 1 named it
        stored = [_code_in(file) for file in (sweep / without_code).rglob("run.json")]
        if stored and all(digests in (None, code) for digests in stored):
            return without_code
        # Version 2 began a row at each edit of a comment. The one that got furthest goes on.
        begun = [row for row in sorted(sweep.glob(f"{without_code}-code-*")) if _has_code(row, code)]
        if begun:
            furthest = max(begun, key=lambda row: len(list(row.rglob("result.json"))))
            return furthest.relative_to(sweep).as_posix()
        rows.append(name_row(earlier_overrides, _version_2_code(code)))
    for row in rows:
        if any(job.startswith(f"{row}/") for job in planned_jobs):
            return row
    return name_row(overrides, code)


def _has_code(row: Path, code: Mapping[str, str]) -> bool:
    return any(_code_in(file) == code for file in row.rglob("run.json"))


def _code_in(file: Path) -> dict[str, str] | None:
    """Returns the digests in a `run.json` as they are made today, or None if it has none or is damaged."""
    content = _read_json(file)
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        return _current_code(content, file) if content["version"] < 3 else dict(content["code"])
    return None


def _current_code(content: Content, file: Path) -> dict[str, str]:
    """Returns a version 2 run's digests, with today's for each method whose code is at hand, byte for byte.

    That code is the run's copy, or an installed method, or the copy of a file that extends an installed method.
    """
    code = dict(content["code"])
    folders = [file.parent, *map(Path, (content.get("merged") or {}).get("kept", []))]
    for name in code.keys() & set(registry.split(content["algorithm"])):
        copy = _copied_sources(folders, name, content.get("method_files", {}).get(name, ""))
        installed = (sources_of(method) for method in registry.algorithms().values() if copy or method.name == name)
        for more in chain([{}], installed):
            sources = copy | more
            if _version_2_digest(sources) == code[name]:
                code[name] = digest_of_sources(sources.values())
                break
    return {name: digest for name, digest in code.items() if digest}


def _copied_sources(folders: Iterable[Path], name: str, argument: str) -> dict[Path, bytes]:
    """Returns the files of the first copy that these runs have of a method. Nothing in them is run."""
    for folder in folders:
        main = folder / "code" / name / re.sub(r":\w+$", "", argument)
        with suppress(OSError):
            if main.is_file():
                return {file: file.read_bytes() for file in files_imported("copy", main)}
    return {}


def _version_2_code(code: Mapping[str, str]) -> dict[str, str]:
    """Returns the digests that version 2 would give to the loaded methods that have these today."""
    earlier = dict(code)
    for method in (*registry.algorithms().values(), *method_files.loaded_methods()):
        if method.name in code and code_digest(method) == code[method.name]:
            earlier[method.name] = _version_2_digest(sources_of(method))
    return earlier


def _version_2_digest(sources: Mapping[Path, bytes]) -> str:
    digests = set()
    for file, source in sources.items():
        is_shipped = file.parent == Path(methods.__path__[0]) and digest_of_sources([source]) is None
        if not is_shipped:
            digests.add(hashlib.sha256(source.replace(b"\r\n", b"\n")).hexdigest()[:16])
    return digest_of(sorted(digests))[:12]


def _renamed(values: Content) -> Content:
    return {_current_name(name): value for name, value in values.items()}


def _current_name(typed: str) -> str:
    earlier = find(typed, RENAMED)
    return RENAMED[earlier] if earlier else typed


def _renamed_in_command(command: str) -> str:
    if "--set" not in command:
        return command
    words = shlex.split(command)
    for position in range(1, len(words)):
        if words[position - 1] == "--set":
            name, _, value = words[position].partition("=")
            words[position] = f"{_current_name(name)}={value}"
    return shlex.join(words)


def _completed_hparams(content: Content) -> Content:
    """Returns the run's hyper-parameters, with defaults for those that its methods have gained since."""
    stored = content["hparams"]
    names = _names_of(content["algorithm"])
    if names is None or content.get("code", {}).keys() & set(names.owners.values()):
        return stored  # today's method of that name may be another one
    completed = dict(stored)
    for name in names.owners:
        field = names.fields[name]
        # Version 1 held one `lambda` for both `dann.lambda` and `fishr.lambda`.
        completed[name] = stored.get(name, stored.get(field.name, field.default))
        if field.name not in names.fields:
            completed.pop(field.name, None)
    return completed


@cache
def _names_of(algorithm: str) -> SettingNames | None:
    installed = registry.algorithms()
    names = registry.split(algorithm)
    if all(name in installed for name in names):
        return SettingNames([installed[name] for name in names])
    return None


def _read_json(file: Path) -> Content:
    """Returns the file's content, or nothing if it is damaged, which its own reader reports."""
    with suppress(OSError, ValueError, RecursionError):
        content = json.loads(file.read_bytes())
        if isinstance(content, dict):
            return content
    return {}
