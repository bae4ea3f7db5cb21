import h5py
import numpy as np
import pytest

from dgcli.data.cache import RowCache, in_batches

ALL = np.arange(40)
EXPECTED = np.arange(40 * 50, dtype=np.float32).reshape(40, 50)


def fill(needed=ALL, key="key", fail_at=None):
    computed = []

    def compute(piece):
        if len(computed) == fail_at:
            raise KeyboardInterrupt
        computed.append(int(piece[0]))
        return EXPECTED[piece]

    cache = RowCache("features", key, in_batches(ALL, 10), (50,), np.float32)
    assert np.array_equal(cache.filled(needed, compute, "Filling")[needed], EXPECTED[needed])
    return cache.path, computed


def test_only_missing_pieces_are_computed_and_other_tools_can_read_the_file():
    assert fill(np.array([12, 35]))[1] == [10, 30]
    path, computed = fill()
    assert computed == [0, 20]
    assert fill()[1] == []
    assert fill(key="other")[1] == [0, 10, 20, 30]
    with h5py.File(path) as file:
        assert np.array_equal(file["values"], EXPECTED)


def test_an_interruption_keeps_the_finished_pieces():
    with pytest.raises(KeyboardInterrupt):
        fill(fail_at=3)
    assert fill()[1] == [30]


@pytest.mark.parametrize(
    ("damage", "rebuilt"),
    [
        (lambda data: data[:-5] + b"\x55" + data[-4:], [30]),
        (lambda data: data[: len(data) // 2], [0, 10, 20, 30]),
        (lambda data: b"junk" + data[4:], [0, 10, 20, 30]),
        (lambda data: b"", [0, 10, 20, 30]),
    ],
)
def test_damage_is_named_and_rebuilt(damage, rebuilt, capsys):
    path, _ = fill()
    path.write_bytes(damage(path.read_bytes()))
    assert fill()[1] == rebuilt
    assert f"{path} is damaged" in capsys.readouterr().err
