import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from dgcli.core.runtime import Compiled, Unsupported, convert
from tests.support.needs import ROOT, openvino
from tests.support.server import Server

pytestmark = pytest.mark.usefixtures("has_openvino")

# An audit hook sees every use of Python's sockets, and stops it. It stops new processes too, which it could not watch.
WATCHED = """
import atexit, json, sys

attempts = []

def block(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendto", "socket.sendmsg",
                 "urllib.Request", "subprocess.Popen", "os.fork", "os.exec", "os.posix_spawn", "os.system"):
        attempts.append(event)
        raise OSError("blocked by the test")

import multiprocessing.process, torch
multiprocessing.process.BaseProcess.start = lambda self: block("os.fork", ())
sys.addaudithook(block)
atexit.register(lambda: print(json.dumps([attempts, "openvino_telemetry" in sys.modules])))
"""
USE = """
from dgcli.core.runtime import Compiled, convert
network, image = torch.nn.Conv2d(3, 2, 3), torch.ones(1, 3, 8, 8)
Compiled(convert(network, image), "float32", 1).check(image, network(image).detach(), 1e-4)
"""
STAND_IN = """
import contextlib, pathlib, types, urllib.request
sys.modules["openvino_telemetry"] = types.ModuleType("openvino_telemetry")
pathlib.Path.home().joinpath("consent").touch()
with contextlib.suppress(OSError):
    urllib.request.urlopen({url!r})
"""


@pytest.fixture
def has_openvino():
    openvino()


def watch(program):
    """Returns what a program tries to send, whether it loads the telemetry, and what it writes in an empty home."""
    home = Path("home").absolute()
    home.mkdir()
    kept = {name: os.environ[name] for name in ("PATH", "SYSTEMROOT", "LD_LIBRARY_PATH") if name in os.environ}
    places = dict.fromkeys(("HOME", "USERPROFILE", "LOCALAPPDATA"), str(home))
    command = [sys.executable, "-c", WATCHED + program]
    environment = {**kept, **places, "PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    attempts, loaded = json.loads(done.stdout.splitlines()[-1])
    return attempts, loaded, [path.name for path in home.rglob("*")]


@pytest.mark.slow
def test_converting_and_running_sends_nothing_and_writes_nothing():
    assert watch(USE) == ([], False, [])


@pytest.mark.slow
def test_the_watch_notices_a_request_a_file_and_the_telemetry_module():
    """With stand-ins for all three, so that even this control aims nothing at another machine."""
    with Server() as server:
        attempts, loaded, written = watch(STAND_IN.format(url=server.add("event", b"")))
    assert (attempts, loaded, written) == (["urllib.Request"], True, ["consent"])


@pytest.mark.slow
def test_a_program_that_calls_dgcli_can_still_reach_the_conversion_tool():
    tool = "import types; sys.modules['openvino.tools.ovc'] = types.SimpleNamespace(convert_model=abs)\n"
    check = "assert 'openvino.tools.ovc' not in sys.modules\n" + tool + "import openvino\n"
    assert watch(USE + check + "assert openvino.convert_model(-1) == 1") == ([], False, [])


class Tokens(nn.Module):
    def __init__(self, pool):
        super().__init__()
        self.pool = pool
        self.layer = nn.TransformerEncoderLayer(8, 2, 24, batch_first=True, norm_first=True).train()
        self.layer.dropout.p = self.layer.dropout1.p = self.layer.dropout2.p = self.layer.self_attn.dropout = 0

    def forward(self, tokens):
        return self.pool(self.layer(tokens))


@pytest.mark.parametrize(
    ("pool", "tokens_computed"),
    [
        (lambda x: x[:, 0], [1]),
        (lambda x: x[:, 1], [5]),
        (lambda x: x[:, 1:][:, 0], [5]),
        (lambda x: x[:, 0] + x.mean(1), [1, 5]),
        (lambda x: nn.functional.layer_norm(x, (5, 8))[:, 0], [5]),
    ],
)
def test_the_class_token_is_computed_alone_and_the_others_only_if_they_are_read(pool, tokens_computed):
    torch.manual_seed(0)
    network = Tokens(pool)
    tokens = torch.randn(1, 5, 8)
    model = convert(network, torch.zeros(1, 5, 8))
    hidden = (node for node in model.get_ops() if node.get_type_name() == "Relu")
    assert sorted(list(node.get_output_shape(0)) for node in hidden) == [[1, count, 24] for count in tokens_computed]
    torch.testing.assert_close(Compiled(model, "float32", 1)(tokens), network(tokens).detach())


def test_an_operation_that_openvino_lacks_is_named():
    with pytest.raises(Unsupported, match="conversion failed"):
        convert(Tokens(lambda x: torch.linalg.svdvals(x)), torch.zeros(1, 5, 8))
