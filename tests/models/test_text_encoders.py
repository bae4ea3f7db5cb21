"""Each kind of transformers model as a text encoder."""

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from dgcli.core import cache
from dgcli.core.errors import UserError
from dgcli.models.text_encoders import embed_sentences
from tests.support.hf import SMALL, SMALL_VIT, tiny_hf

CPU = torch.device("cpu")
WORDS = ["<pad>", "red", "bird", "<end>"]
SENTENCES = ["red " * 20, "bird", "red bird"]


def save_with_tokenizer(model_type, **config):
    _, model = tiny_hf("model", model_type, **config)
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(single="$A <end>", special_tokens=[("<end>", 3)])
    names = ["input_ids", "attention_mask"]
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", model_input_names=names
    )
    wrapped.save_pretrained("model")
    return model


@torch.no_grad()
def test_clip_gives_its_projected_text_embedding_and_cuts_a_long_sentence():
    text = {**SMALL, "vocab_size": 4, "max_position_embeddings": 8, "bos_token_id": 0, "eos_token_id": 3}
    model = save_with_tokenizer("clip", vision_config=SMALL_VIT, text_config=text, projection_dim=6)
    for embedding, tokens in zip(embed_sentences("model", SENTENCES, CPU), ([1] * 7, [2], [1, 2]), strict=True):
        expected = model.text_projection(model.text_model(torch.tensor([[*tokens, 3]])).pooler_output)
        assert np.allclose(embedding, expected[0], atol=1e-5)


@torch.no_grad()
def test_an_encoder_decoder_gives_the_mean_of_its_encoder():
    model = save_with_tokenizer("t5", vocab_size=4, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    expected = model.encoder(torch.tensor([[2, 3]])).last_hidden_state.mean(1)
    assert np.allclose(embed_sentences("model", SENTENCES, CPU)[1], expected[0], atol=1e-5)


def test_a_model_that_reads_no_text_is_refused():
    save_with_tokenizer("vit", **SMALL_VIT)
    with pytest.raises(UserError, match="reads no text"):
        embed_sentences("model", SENTENCES, CPU)


@pytest.mark.parametrize("damage", ["cut", "flipped"])
def test_damaged_embeddings_are_computed_again(damage):
    save_with_tokenizer("t5", vocab_size=4, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    expected = embed_sentences("model", SENTENCES, CPU)
    (entry,) = cache.SENTENCES.folder.glob("*.h5")
    content = entry.read_bytes()
    entry.write_bytes(content[:-50] if damage == "cut" else content.replace(expected[0].tobytes(), bytes(32)))
    assert entry.read_bytes() != content
    assert np.array_equal(embed_sentences("model", SENTENCES, CPU), expected)
