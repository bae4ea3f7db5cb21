"""Times features or styling in whichever dgcli is on PYTHONPATH, today's or release 0.1.0's, and prints JSON."""

import json
import resource
import sys
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

try:
    from dgcli.core.devices import choose_device, fastest_precision, one_core_per_call
    from dgcli.core.process import keep_freed_memory, usable_cores
    from dgcli.core.threads import in_threads
    from dgcli.data.transforms import Preprocessing
    from dgcli.models.frozen import FrozenBackbone

    OPTIONS = {"runtime": "auto"}
    keep_freed_memory()  # as the command line does
except ImportError:
    from builders.base.hardware import one_core_per_call
    from builders.base.places import usable_cores
    from builders.base.threads import in_threads
    from dgcli.data.views import Preprocessing
    from dgcli.inference.frozen import FrozenBackbone
    from dgcli.models.devices import choose_device, fastest_precision

    OPTIONS = {}


def timed(work):
    """Seconds on the clock, and of processor time."""
    before = np.array([time.perf_counter(), time.process_time()])
    work()
    return np.array([time.perf_counter(), time.process_time()]) - before


def features(name, out):
    """The cost of one more image, without that of loading the network, which a large dataset does not feel."""
    from dgcli.runs.datasets import open_dataset

    dataset, device = open_dataset(None), choose_device("cpu")
    backbone = FrozenBackbone.named(name, 224, True, device, fastest_precision(device))
    preprocessing = Preprocessing(224, "domainbed", backbone.spec.mean, backbone.spec.std)
    domains, counts = np.array(dataset.samples.domain), {}

    def extract(domain):
        rows = np.flatnonzero(domains == dataset.domains.index(domain))
        inputs = backbone.features(dataset, preprocessing, rows, **OPTIONS)
        np.savez(out, rows=rows, features=inputs.load(rows).numpy())
        counts[domain] = len(rows)

    extract("first")
    few, many = timed(lambda: extract("few")), timed(lambda: extract("many"))
    return (many - few) / (counts["many"] - counts["few"])


def styling(model, folder):
    from builders.styles import weights
    from builders.styles.models import Style
    from builders.styles.stylist import Stylist

    style, photos = Style(model), [[Image.open(file).convert("RGB")] for file in sorted(Path(folder).glob("photo*"))]
    stylist = Stylist(style.load(weights.find_files(Path(folder), style.needs())), torch.device("cpu"))
    with one_core_per_call():
        passes = [timed(lambda: list(in_threads(stylist, photos, usable_cores()))) for _ in range(3)]
    return np.min(passes, 0) / len(photos)


if __name__ == "__main__":
    clock, processor = globals()[sys.argv[1]](*sys.argv[2:])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(json.dumps({"clock": clock, "processor": processor, "peak": peak}))
