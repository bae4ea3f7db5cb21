import pytest


@pytest.fixture
def few_strokes(monkeypatch):
    small = {"painter._GRIDS": (1, 3), "painter._STROKES_TO_A_BLOCK": 2, "painter._CANVAS": 48, "search._STEPS": 2}
    for name, value in small.items():
        monkeypatch.setattr(f"builders.styles.strokes.{name}", value)
