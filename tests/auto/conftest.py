import pytest

from tests.support.small_models import use_small_candidates


@pytest.fixture(autouse=True)
def small_backbones(monkeypatch):
    return use_small_candidates(monkeypatch)
