"""What a backbone's name means. Nothing here loads weights, and torch is imported only to ask timm or open_clip."""

import json
import os
from functools import cache
from pathlib import Path

from dgcli.core.errors import UserError
from dgcli.core.files import file_digest
from dgcli.core.names import choose

JOIN, TINY, MNIST = "+", "tiny-cnn", "mnist-cnn"
_OWN_LIBRARIES = {TINY: "tiny", MNIST: "mnist"}
WEIGHT_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".pkl", ".tar")


def backbone_parts(name: str) -> list[str]:
    """The backbones that `A+B` joins, in order; for any other name, that name. A `+` in a path that exists is kept."""
    pieces, parts = name.split(JOIN), []
    while pieces:
        count = next((n for n in range(len(pieces), 1, -1) if local_path(JOIN.join(pieces[:n]))), 1)
        parts.append(JOIN.join(pieces[:count]))
        pieces = pieces[count:]
    if not all(parts):
        raise UserError(f"The backbone {name!r} has an empty name in it. Give one name, or join several as A+B.")
    return parts


def local_path(name: str) -> Path | None:
    """The file or folder that a single backbone's name holds, if any. A published name wins over a folder's."""
    bare = name.removeprefix("hf:").removeprefix("open_clip:")
    candidates = [bare, bare.partition("/")[2] if name.startswith("open_clip:") else bare.rpartition("#")[0]]
    path = next((Path(path) for path in candidates if os.path.exists(path)), None)  # noqa: PTH110 (it never raises)
    return None if path is None or name in _OWN_LIBRARIES or _is_timm_name(name) else path


def local_digests(name: str) -> list[str] | None:
    """Of the files of a model on the disk; None for a published one."""
    if (path := local_path(name)) is None:
        return None
    files = sorted(path.iterdir()) if path.is_dir() else [path, path.with_name("config.json")]
    states = [(file.absolute(), file.stat()) for file in files if file.is_file()]
    return [_digest(file, (state.st_size, state.st_mtime_ns, state.st_ctime_ns)) for file, state in states]


@cache
def _digest(file: Path, state: tuple[int, ...]) -> str:
    """A sweep asks once for each job."""
    return file_digest(file)


def chosen_prefix(name: str) -> str | None:
    """From `FILE#PREFIX`, which picks one of the networks in a checkpoint."""
    is_whole_path = os.path.exists(name.removeprefix("hf:"))  # noqa: PTH110
    return None if is_whole_path or "#" not in name else name.rpartition("#")[2]


def library_of(name: str) -> str:
    if len(backbone_parts(name)) > 1:
        return "joined"
    if name in _OWN_LIBRARIES:
        return _OWN_LIBRARIES[name]
    if name.startswith("open_clip:"):
        return "open_clip"
    if name.startswith("hf:"):
        if name.startswith(("hf:.", "hf:/")) and local_path(name) is None:
            raise UserError(f"There is no file or folder {name.removeprefix('hf:')}.")
        return "transformers"
    if (path := local_path(name)) is None:
        if name.endswith(WEIGHT_SUFFIXES) or "/" in name.removeprefix("timm/") or "\\" in name:
            raise UserError(f"There is no file or folder {name}. For a model on the Hugging Face hub, write hf:{name}.")
        return "timm"
    if (folder_of(path) / "open_clip_config.json").is_file():
        return "open_clip"
    return "transformers" if "model_type" in config_beside(path) else "timm"


def check_backbone_name(name: str) -> None:
    """Refuse what can be seen to be wrong without weights or the network. A repository on the hub cannot."""
    for part in backbone_parts(name):
        library, path = library_of(part), local_path(part)
        if library == "timm":
            timm_architecture(path) if path else timm_name(part)
        elif library == "open_clip":
            open_clip_name(part)


def folder_of(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def config_beside(path: Path) -> dict[str, object]:
    file = folder_of(path) / "config.json"
    try:
        config = json.loads(file.read_bytes()) if file.is_file() else {}
    except ValueError as error:
        raise UserError(f"{file} is not valid JSON ({error}). Fix it, or move it away from the weights.") from None
    return config if isinstance(config, dict) else {}


def timm_name(name: str) -> str:
    """`ARCHITECTURE` or `ARCHITECTURE.TAG`, as timm spells them."""
    import timm

    architecture, _, tag = name.removeprefix("timm/").partition(".")
    if not timm.is_model(architecture):
        architecture = choose(architecture, timm.list_models(), "timm backbone")
    known = timm.models.get_arch_pretrained_cfgs(architecture)
    return choose(f"{architecture}.{tag}", known, f"weights of {architecture}") if tag else architecture


def _is_timm_name(name: str) -> bool:
    if name.endswith(WEIGHT_SUFFIXES) or not name[0].isalnum() or set(name.removeprefix("timm/")) & set("/\\:+#"):
        return False
    try:
        return timm_name(name) == name.removeprefix("timm/")
    except UserError:
        return False


def timm_architecture(path: Path) -> str:
    """From the config that timm saves beside its weights, or else from the start of the name."""
    import timm

    architecture = str(config_beside(path).get("architecture") or path.name.replace("-", ".").partition(".")[0])
    if not timm.is_model(architecture):
        raise UserError(
            f"Cannot tell which network {path} holds. Name the file after its timm architecture (resnet50.pth or "
            "resnet50-mine.ckpt), or give a folder saved by timm, transformers or open_clip, with its config file."
        )
    return architecture


def open_clip_name(name: str) -> tuple[str, str | None]:
    """open_clip's own model name and weights tag, from `open_clip:MODEL/TAG` or a saved folder."""
    import open_clip

    source = name.removeprefix("open_clip:")
    if (path := Path(source)).exists():
        return f"local-dir:{folder_of(path)}", None
    model, _, tag = source.partition("/")
    if not tag:
        raise UserError(
            f"{name!r} names no weights. Write open_clip:MODEL/TAG, as in open_clip:ViT-B-32-quickgelu/openai."
        )
    model = choose(model, open_clip.list_models(), "open_clip model")
    if local_path(name) is None and not open_clip.get_pretrained_cfg(model, tag):
        tag = choose(tag, open_clip.list_pretrained_tags_by_model(model), f"tag or file for {model}")
    return model, tag
