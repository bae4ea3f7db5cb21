"""`python -m benchmarks.figures TOPIC FOLDER` prints a table of docs/results.md from the finished runs under FOLDER."""

import importlib
import os
import sys
from pathlib import Path

from dgcli.core.log import logger
from dgcli.core.process import keep_freed_memory
from dgcli.runs.folder import runs_under

TOPICS = ("accuracy", "balanced", "explanations", "marks", "audit", "deploying", "shifts", "unknown", "adapting")


def main(topic=None, folder=None):
    if topic not in TOPICS or not folder:
        sys.exit(f"Give a topic ({', '.join(TOPICS)}) and a folder of runs.")
    if not (runs := [run for run in runs_under(Path(folder)) if run.model_file.exists()]):
        sys.exit(f"There is no finished run under {folder}. docs/results.md has the commands that make them.")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    logger.setLevel("ERROR")
    keep_freed_memory()
    for row in importlib.import_module(f"benchmarks.figures.{topic}").measure(runs):
        print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
