"""Small, randomly initialised transformers models, saved as the hub's are."""

import json
from pathlib import Path

SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
SMALL_VIT = {**SMALL, "image_size": 32, "patch_size": 8}


def tiny_hf(folder, model_type, mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5), **config):
    """The folder's name, and the model in it."""
    import torch
    import transformers

    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(model_type, **config))
    model.save_pretrained(folder)
    Path(folder, "preprocessor_config.json").write_text(json.dumps({"image_mean": mean, "image_std": std}), "utf-8")
    return str(folder), model.eval()


def tiny_siglip(folder):
    text = {**SMALL, "vocab_size": 8, "bos_token_id": 1, "eos_token_id": 2}
    return tiny_hf(folder, "siglip", vision_config=SMALL_VIT, text_config=text)
