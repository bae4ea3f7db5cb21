import io
import re

from rich.console import Console

from dgcli.core import log, progress


def test_without_a_terminal_a_line_with_the_time_left_comes_within_seconds(monkeypatch, capsys):
    clock = iter([0, 1, 2.5, 3, 23])
    monkeypatch.setattr(progress.time, "monotonic", lambda: next(clock))
    with progress.progress("Working", 1000, done=500) as meter:
        for _ in range(4):
            meter.advance(5)
    monkeypatch.undo()
    assert capsys.readouterr().err.splitlines() == [
        "Working: 510/1,000, 0:02:02 left",
        "Working: 520/1,000, 0:09:12 left",
    ]


def test_a_terminal_gets_a_bar_and_the_label_stays_text(monkeypatch):
    screen = io.StringIO()
    terminal = Console(file=screen, force_terminal=True, width=80, _environ={})
    for module in (log, progress):
        monkeypatch.setattr(module, "console", terminal)
    with progress.progress("[red]birds", 4) as meter:
        meter.advance(2)
    assert re.search(r"\[red\]birds.*50%", screen.getvalue())
