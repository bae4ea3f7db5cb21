"""Sentence embeddings from a pretrained text model, computed once and cached."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path

import h5py
import numpy as np
import torch
from torch import Tensor

from dgcli.core.cache import SENTENCES
from dgcli.core.errors import UserError
from dgcli.core.files import replacing
from dgcli.core.progress import progress
from dgcli.data.batching import in_batches
from dgcli.models.backbone_names import open_clip_name
from dgcli.models.backbones import identity_of
from dgcli.models.hub import loading, quiet_transformers

Encoder = Callable[[list[str]], Tensor]

SIGLIP_TYPES = ("siglip", "siglip2")
_BATCH = 128
_SENTENCES_PER_ENTRY = 64 * _BATCH
"""A stopped command loses at most so many."""


def embed_sentences(name: str, sentences: Sequence[str], device: torch.device) -> np.ndarray:
    """Returns a row for each sentence. The model is loaded only if the cache lacks some of them."""
    get_encoder = cache(lambda: _load_encoder(name, device))
    model_key = identity_of(name)

    def write(part: list[str], entry: Path) -> None:
        encode = get_encoder()
        batches = []
        with progress("Embedding texts", len(part)) as meter:
            for start in range(0, len(part), _BATCH):
                batches.append(encode(part[start : start + _BATCH]).cpu().numpy())
                meter.advance(len(batches[-1]))
        with replacing(entry) as scratch, h5py.File(scratch, "w", libver="latest", locking=False) as file:
            file.create_dataset("embeddings", data=np.concatenate(batches), dtype=np.float32, fletcher32=True)

    by_length = np.argsort([len(sentence) for sentence in sentences], kind="stable")  # less padding
    embeddings = []
    # Padding changes the last bits of an embedding, so an entry is keyed by all the sentences that were batched for it.
    for positions in in_batches(by_length, _SENTENCES_PER_ENTRY):
        part = [sentences[position] for position in positions]
        embeddings.append(SENTENCES.get([model_key, part], ".h5", _read_embeddings, partial(write, part)))
    return np.concatenate(embeddings)[np.argsort(by_length)]


def _read_embeddings(entry: Path) -> np.ndarray:
    try:
        with h5py.File(entry, "r", locking=False) as file:
            return file["embeddings"][:]
    except (OSError, KeyError) as error:
        raise UserError(f"{entry} is damaged. Delete it.") from error


def _load_encoder(name: str, device: torch.device) -> Encoder:
    is_open_clip = name.startswith("open_clip:") or (Path(name) / "open_clip_config.json").is_file()
    with loading(name, "--set text_encoder=FOLDER"):
        if is_open_clip:
            encoder = _open_clip_encoder(name, device)
        else:
            encoder = _transformers_encoder(name.removeprefix("hf:"), device)
    return torch.no_grad()(encoder)


def _open_clip_encoder(name: str, device: torch.device) -> Encoder:
    import open_clip

    from dgcli.models.backbones.from_open_clip import whole_model

    model = whole_model(name).to(device).eval()
    tokenizer = open_clip.get_tokenizer(open_clip_name(name)[0])
    return lambda sentences: model.encode_text(tokenizer(sentences).to(device))


@quiet_transformers()
def _transformers_encoder(name: str, device: torch.device) -> Encoder:
    from transformers import AutoConfig, AutoModel, AutoTokenizer, SiglipTextModel

    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    is_siglip = config.model_type in SIGLIP_TYPES
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if is_siglip:
        model = SiglipTextModel.from_pretrained(name, config=config.text_config)
    else:
        model = AutoModel.from_pretrained(name, trust_remote_code=False)
    model = model.float().to(device).eval()

    def encode_text_tower(sentences: list[str]) -> Tensor:
        length = min(config.text_config.max_position_embeddings, tokenizer.model_max_length)
        batch = tokenizer(sentences, padding=True, truncation=True, max_length=length, return_tensors="pt").to(device)
        features = model.get_text_features(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"])
        return features if isinstance(features, Tensor) else features.pooler_output  # as transformers 4 and 5 give it

    def encode_siglip(sentences: list[str]) -> Tensor:
        # SigLIP was trained on lower-case text, padded to its full length.
        lower = [sentence.lower() for sentence in sentences]
        length = model.config.max_position_embeddings
        batch = tokenizer(lower, padding="max_length", truncation=True, max_length=length, return_tensors="pt")
        return model(input_ids=batch["input_ids"].to(device)).pooler_output

    def encode_mean_pooled(sentences: list[str]) -> Tensor:
        batch = tokenizer(sentences, padding=True, truncation=True, max_length=256, return_tensors="pt").to(device)
        mask = batch["attention_mask"][:, :, None]
        return (model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)

    if is_siglip:
        return encode_siglip
    if hasattr(model, "get_text_features"):
        return encode_text_tower
    if config.is_encoder_decoder:
        model = model.get_encoder()
    if model.main_input_name != "input_ids":
        raise UserError(f"{name} is a {config.model_type} model, which reads no text. Choose another text_encoder.")
    return encode_mean_pooled
