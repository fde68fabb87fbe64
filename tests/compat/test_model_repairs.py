from argparse import Namespace

import numpy as np
import pytest
import torch
from fairseq.data import Dictionary, TokenBlockDataset, data_utils
from fairseq.models.bart import BARTModel, mbart_base_architecture
from fairseq.models.transformer import (
    TransformerConfig,
    TransformerEncoderBase,
    transformer_encoder,
)
from fairseq.modules import DynamicCRF, transformer_layer
from fairseq.sequence_generator import SequenceGenerator

from fairseq_plugin.compat import torch_prerelease


def loaded_encoder():
    config = TransformerConfig(max_source_positions=8)
    config.encoder = type(config.encoder)(embed_dim=8, ffn_embed_dim=8, layers=1, attention_heads=2)
    torch.manual_seed(0)
    encoder = TransformerEncoderBase(config, Dictionary(), torch.nn.Embedding(8, 8, padding_idx=1))
    encoder.load_state_dict(encoder.state_dict())  # only a loaded encoder takes the private kernel
    return encoder.eval()


@torch.no_grad()
def encode(tokens):
    return loaded_encoder()(torch.tensor(tokens))["encoder_out"][0]


def test_a_post_norm_encoder_takes_a_padded_batch():
    padded = encode([[4, 5, 6, 2], [1, 1, 7, 2]])
    torch.testing.assert_close(padded[2:, 1:], encode([[7, 2]]))


def test_the_encoder_runs_on_a_torch_built_from_source(monkeypatch):
    expected = encode([[4, 2]])
    monkeypatch.setattr(torch, "__version__", "2.6.0a0+df5bbc0")
    for module in (transformer_encoder, transformer_layer):
        monkeypatch.setattr(module, "int", int, raising=False)  # so that the repair is undone
    torch_prerelease.apply()
    torch.testing.assert_close(encode([[4, 2]]), expected)


def test_bart_reads_each_sentences_own_source_after_a_generator_is_built():
    shape = {"layers": 1, "embed_dim": 8, "ffn_embed_dim": 8, "attention_heads": 2}
    sides = ("encoder", "decoder")
    args = Namespace(**{f"{side}_{key}": size for side in sides for key, size in shape.items()})
    mbart_base_architecture(args)
    dictionary = Dictionary()
    task = Namespace(source_dictionary=dictionary, target_dictionary=dictionary)
    torch.manual_seed(0)
    model = BARTModel.build_model(args, task).eval()
    batch = torch.tensor([[0, 2], [3, 2]]), torch.tensor([2, 2]), torch.tensor([[2], [2]])
    expected = model(*batch)[0]

    SequenceGenerator([model], dictionary, beam_size=2)

    assert torch.equal(model(*batch)[0], expected)
    assert model.decoder.layers[0].encoder_attn.beam_size == 2


def test_a_language_model_splits_its_text_into_sentences():
    sentences = [torch.tensor([4, 2]), torch.tensor([5, 6, 2])]
    blocks = TokenBlockDataset(sentences, [2, 3], 8, pad=1, eos=2, break_mode="eos")
    assert blocks[1].tolist() == [5, 6, 2]


def test_a_crf_scores_a_target():
    torch.manual_seed(0)
    crf = DynamicCRF(num_embedding=6, low_rank=2, beam_size=3)
    score = crf(torch.randn(1, 2, 6), torch.tensor([[4, 2]]), torch.ones(1, 2, dtype=torch.bool))
    assert -torch.inf < score.item() < 0


@pytest.mark.skipif(
    "default_rng" in data_utils.compute_mask_indices.__code__.co_names,
    reason="git main calls a `randint` that its generator has never had",
)
def test_spans_are_masked_without_overlap():
    np.random.seed(0)
    mask = data_utils.compute_mask_indices((1, 100), None, 0.2, 5, no_overlap=True)
    assert mask.sum() == pytest.approx(20, abs=5)
