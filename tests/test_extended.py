"""The extended transformer's arithmetic."""

import pytest
import torch
from extended_zoo import OPTIONS, ExtendedZoo


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    return ExtendedZoo(tmp_path_factory.mktemp("zoo"))


def training_batch(task, rows=range(20)):
    task.load_dataset("test")
    dataset = task.dataset("test")
    return dataset.collater([dataset[row] for row in rows])


@pytest.mark.parametrize("name", OPTIONS)
@torch.no_grad()
def test_steps_equal_the_full_pass(zoo, name):
    task, (model,) = zoo.load(name)
    batch = training_batch(task)
    net_input, is_real = batch["net_input"], batch["target"] != 1
    logits, extra = model(**net_input)
    encoded, state, steps = model.encoder.forward_torchscript(net_input), {}, []
    for end in range(1, is_real.size(1) + 1):
        history = {key: net_input[key][:, :end] for key in net_input if key.startswith("prev_")}
        words, more = model.decoder(encoder_out=encoded, incremental_state=state, **history)
        steps.append(torch.cat([words, *more["factor_logits"]], dim=2))
    whole = torch.cat([logits, *extra["factor_logits"]], dim=2)
    torch.testing.assert_close(torch.cat(steps, 1)[is_real], whole[is_real], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", OPTIONS)
@torch.no_grad()
def test_padding_changes_nothing(zoo, name):
    task, (model,) = zoo.load(name)
    alone = model.encoder.forward_torchscript(zoo.sample_for(task, slice(12, 13))["net_input"])
    for left_pad in (True, False):
        net_input = zoo.sample_for(task, left_pad=left_pad)["net_input"]
        encoded = model.encoder.forward_torchscript(net_input)
        encoded = model.encoder.reorder_encoder_out(encoded, torch.tensor([12]))
        is_padding = encoded["encoder_padding_mask"][0][0]
        assert is_padding.any()
        torch.testing.assert_close(encoded["encoder_out"][0][~is_padding], alone["encoder_out"][0])
        torch.testing.assert_close(encoded.get("length_ratio"), alone.get("length_ratio"))
