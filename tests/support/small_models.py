"""Randomly initialised models of the kinds that the model search tries, small enough to run in a moment."""

import json
from dataclasses import replace
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from dgcli.auto import candidates

SIZE = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
PATCHES = {"image_size": 32, "patch_size": 8}


def _save(model, folder):
    model.save_pretrained(folder)
    normalisation = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(normalisation), encoding="utf-8")
    return folder


def save_small_dinov2(folder):
    torch.manual_seed(0)
    return _save(transformers.Dinov2Model(transformers.Dinov2Config(**SIZE, **PATCHES)), folder)


def save_small_siglip(folder):
    torch.manual_seed(0)
    words = ["<pad>", "<unk>", "red", "green", "blue"]
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>").save_pretrained(folder)
    text = {**SIZE, "vocab_size": len(words), "max_position_embeddings": 12, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.SiglipConfig(text_config=text, vision_config={**SIZE, **PATCHES})
    return _save(transformers.SiglipModel(config), folder)


def save_small_resnet(folder):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16, 16], depths=[1, 1, 1], layer_type="basic")
    return _save(transformers.ResNetModel(config), folder)


def use_small_candidates(monkeypatch):
    """Gives the model search these models in place of its own. Returns the names of SigLIP, DINOv2 and the ResNet."""
    savers = (save_small_siglip, save_small_dinov2, save_small_resnet)
    siglip, dinov2, resnet = names = [f"hf:{save(Path(save.__name__).absolute())}" for save in savers]
    tunable = (
        candidates.Tunable(dinov2, 32, gmacs=0.001, lr=3e-3, tuned_blocks=1),
        candidates.Tunable(resnet, 32, gmacs=0.001, lr=1e-2, is_convolutional=True),
    )
    monkeypatch.setattr(candidates, "FROZEN", ((siglip,), (dinov2,)))
    monkeypatch.setattr(candidates, "TUNABLE", tunable)
    monkeypatch.setattr(candidates, "CONVOLUTIONAL", resnet)
    monkeypatch.setattr(candidates, "STUDENT", replace(tunable[0], tuned_blocks=0))
    return names
