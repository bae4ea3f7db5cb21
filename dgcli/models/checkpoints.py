"""Finding a backbone's weights in a file that other training code saved. Reading one runs no code."""

import collections
import pickle
import warnings
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace

import safetensors.torch
import torch
from torch import Tensor

from dgcli.core.errors import UserError
from dgcli.core.log import say
from dgcli.models.tensors import Weights, digest_weights

_TENSOR_MAKERS = ("_rebuild_tensor_v2", "_rebuild_parameter")
# torch.compile's wrapper, and where a pickled module keeps its contents.
_TRANSPARENT = ("_orig_mod", "_modules", "_parameters", "_buffers")
# Of several networks in a file, the one that their authors evaluate: timm's and DINO's averages, MoCo's and BYOL's own.
_PREFERRED = {"state_dict_ema", "model_ema", "teacher", "encoder_q", "base_encoder", "online_encoder"}


class _Inert(dict[object, object]):
    """Stands in for every class and function that a file names, and keeps only the state that it is given."""

    dump_patches = False  # torch asks this of a pickled module's class
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *_arguments: object, **_options: object) -> None:
        super().__init__()

    def __call__(self, *_arguments: object) -> "_Inert":
        return _Inert()

    def __setstate__(self, state: object) -> None:
        self.update(state if isinstance(state, dict) else {})

    def extend(self, _items: object) -> None:
        """For a list of the file's own kind."""


class _TensorsOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        if module == "torch._utils" and name in _TENSOR_MAKERS:
            return getattr(torch._utils, name)
        return collections.OrderedDict if (module, name) == ("collections", "OrderedDict") else _Inert


def read_checkpoint(file: Path) -> Weights:
    """Every tensor in the file, under its dotted path."""
    if file.suffix == ".safetensors":
        return dict(_flattened(safetensors.torch.load_file(file), ()))
    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            if any(name.endswith("/constants.pkl") for name in archive.namelist()):
                raise UserError(f"{file} is a TorchScript program, which dgcli does not run. Save its state_dict().")
    # torch's `weights_only` refuses a whole file for the settings objects that frameworks save beside the weights.
    reader = SimpleNamespace(__name__=__name__, Unpickler=_TensorsOnly, load=lambda f, **o: _TensorsOnly(f, **o).load())
    try:
        with warnings.catch_warnings(action="ignore", category=torch.serialization.SourceChangeWarning):
            return dict(_flattened(torch.load(file, "cpu", reader, weights_only=False), ()))
    except (pickle.UnpicklingError, EOFError, RuntimeError, LookupError, ValueError, TypeError) as error:
        raise UserError(
            f"Cannot load {file}: it is not a whole PyTorch checkpoint ({str(error)[:200]}). Copy or save it again."
        ) from None


def _flattened(value: object, path: tuple[str, ...], above: tuple[int, ...] = ()) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield ".".join(word for word in path if word not in _TRANSPARENT), value.detach()
    elif isinstance(value, dict | list | tuple) and id(value) not in above:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flattened(item, (*path, *str(key).split(".")), (*above, id(value)))


def find_network(file: Path, chosen: str | None, lacks: Callable[[Weights], str | None]) -> Weights:
    """The tensors under the innermost prefix that holds a whole network. `lacks` says what a group is missing."""
    groups: dict[str, Weights] = collections.defaultdict(dict)
    for key, tensor in read_checkpoint(file).items():
        words = key.split(".")
        for depth in range(len(words)):
            groups[".".join(words[:depth])][".".join(words[depth:])] = tensor
    if not groups:
        raise UserError(f"Cannot load {file}: it holds no tensors. Save the network's state_dict().")
    whole = [prefix for prefix, group in groups.items() if lacks(group) is None]
    whole = [p for p in whole if not any(other != p and other.startswith(f"{p}." if p else "") for other in whole)]
    if not whole:
        innermost_of_most = max(
            (prefix for prefix in groups if 2 * len(groups[prefix]) > len(groups[""])), key=len, default=""
        )
        raise UserError(
            f"Cannot load {file}: {lacks(groups[innermost_of_most])}. Its keys are like {next(iter(groups['']))!r}. "
            "Check that it is of the architecture that its name or config says. Nothing was loaded in part."
        )
    if chosen is None:
        found = [prefix for prefix in whole if _PREFERRED & set(prefix.split("."))] or whole
    else:
        found = [prefix for prefix in whole if f".{chosen.strip('.')}." in f".{prefix}."]
    if len({digest_weights(groups[prefix]) for prefix in found}) != 1:
        raise UserError(
            f"{file} holds networks under {', '.join(map(repr, whole))}. "
            f"Choose one, as in --backbone '{file}#{whole[0]}'."
        )
    if found[0]:
        say(f"Taking the backbone from {found[0]!r} in {file}")
    return groups[found[0]]
