"""The plugin inside other people's code: the hub, training, and their own generators."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from fairseq import options as parsers
from fairseq.models.transformer import TransformerModel
from fairseq.search import DiverseBeamSearch
from fairseq.sequence_generator import EnsembleModel, SequenceGenerator
from fairseq_cli import train
from zoo import ARCHITECTURES, assert_same, build, decode, schedulers_of, texts

import fairseq_plugin
from fairseq_plugin.engine.fast.model import _fast_models, fast_model
from fairseq_plugin.generators import registry
from fairseq_plugin.generators.beam import BeamGenerator, _engines
from fairseq_plugin.hooks.config import config_of


def hub(zoo, name="postnorm"):
    zoo.path(name)
    return TransformerModel.from_pretrained(str(zoo.folder), f"{name}.pt", str(zoo.data))


@pytest.mark.parametrize("name", ["postnorm", "multilingual"])
def test_the_hub_uses_our_search_and_arranges_weights_once(zoo, name):
    model = hub(zoo, name)
    ours = model.translate(zoo.lines["xx"], max_len_b=12)
    (scheduler,) = schedulers_of(model.models[0])
    batch = scheduler.shared
    assert model.translate(zoo.lines["xx"][:3], max_len_b=12) == ours[:3]
    assert [each.shared for each in schedulers_of(model.models[0])] == [batch]
    assert model.translate(zoo.lines["xx"], max_len_b=12, generator="stock") == ours


def test_a_hub_model_can_be_shared_by_threads(zoo):
    model, lines = hub(zoo), zoo.lines["xx"]
    expected = model.translate(lines, max_len_b=12)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda line: model.translate(line, max_len_b=12), lines)) == expected


def test_models_can_still_be_copied_and_freed(zoo):
    task, models = zoo.load("postnorm")
    expected = decode(task, models, zoo.sample())
    assert_same(decode(task, copy.deepcopy(models), zoo.sample()), expected)
    weights = weakref.ref(_fast_models[models[0]].weights)
    (connection,) = _engines[_fast_models[models[0]]]._worker._by_process.values()
    thread = connection.thread
    del models, connection
    gc.collect()
    thread.join(60)
    assert weights() is None


@pytest.mark.parametrize(("changed", "part"), [(0, "decoder"), (1, "decoder"), (0, "encoder")])
def test_weights_changed_behind_torchs_back_are_noticed(zoo, changed, part):
    task, models = zoo.load("wide:postnorm")
    generator = build(task, models)
    before = generator.generate(models, zoo.sample())
    getattr(models[changed], part).layers[0].self_attn.v_proj.weight.data.neg_()
    after = generator.generate(models, zoo.sample())
    assert texts(after) != texts(before)
    assert_same(after, decode(task, models, zoo.sample(), generator="stock"))


def test_settings_changed_on_the_generator_are_heeded(zoo):
    task, models = zoo.load("postnorm")
    generator = build(task, models)
    generator(zoo.sample())
    generator.beam_size, generator.max_len_b = 2, 4
    assert_same(generator(zoo.sample()), decode(task, models, zoo.sample(), beam=2, max_len_b=4))


def test_a_tasks_own_ensemble_class_goes_to_stock(zoo, monkeypatch, caplog):
    task, models = zoo.load("postnorm")
    own = type("Own", (EnsembleModel,), {})(models)
    generator = SequenceGenerator(own, task.target_dictionary)
    monkeypatch.setattr(type(task), "build_generator", lambda *_: generator)
    assert build(task, models) is generator
    assert "does not cover Own" in caplog.text


def test_a_search_put_in_later_is_heeded(zoo):
    task, models = zoo.load("postnorm")
    generator = build(task, models)
    generator.search = DiverseBeamSearch(task.target_dictionary, 5, 0.5)
    assert_same(generator(zoo.sample()), decode(task, models, zoo.sample(), diverse_beam_groups=5))


def test_eval_bleu_validates_with_our_search_as_training_goes_on(zoo, tmp_path, monkeypatch):
    validations = []
    generate = BeamGenerator._generate

    def generate_and_compare(generator, sample, **kwargs):
        assert generator.model.single_model not in _fast_models, "training should free the cache"
        ours = generate(generator, sample, **kwargs)
        assert_same(ours, SequenceGenerator._generate(generator, sample, **kwargs))
        validations.append([float(each[0]["score"]) for each in ours])
        return ours

    monkeypatch.setattr(BeamGenerator, "_generate", generate_and_compare)
    flags = f"{ARCHITECTURES['wide']} --cpu --optimizer adam --lr 0.001 --max-epoch 2 --no-save"
    flags += ' --batch-size 32 --num-workers 0 --eval-bleu --eval-bleu-args {"max_len_b":8}'
    flags += " --required-batch-size-multiple 1"
    words = [str(zoo.data), "--save-dir", str(tmp_path), *flags.split()]
    args = parsers.parse_args_and_arch(parsers.get_training_parser(), words)
    train.main(config_of(args))
    first, second = validations
    assert first != second


def test_others_can_register_generators(zoo, monkeypatch):
    monkeypatch.setattr(registry, "_factories", dict(registry._factories))
    monkeypatch.setattr(registry, "_automatic", list(registry._automatic))

    @fairseq_plugin.register_generator("narrow", auto=True)
    def narrow(request: fairseq_plugin.GeneratorRequest):
        if request.options.beam > 1:
            raise fairseq_plugin.UnsupportedError("too wide")
        return ("narrow", type(request.build_stock()), len(request.models))

    task, models = zoo.load("postnorm")
    assert build(task, models, beam=1) == ("narrow", SequenceGenerator, 1)
    assert isinstance(build(task, models, beam=2), BeamGenerator)
    with pytest.raises(fairseq_plugin.UsageError, match="too wide"):
        build(task, models, beam=2, generator="narrow")
    with pytest.raises(ValueError, match="already"):
        fairseq_plugin.register_generator("beam")(narrow)


def add_hook(model):
    model.decoder.layers[0].fc1.register_forward_hook(lambda module, inputs, output: -output)


def replace_forward(model):
    model.decoder.layers[1].fc2.forward = lambda hidden: hidden[..., :24]


def subclass_layer(model):
    layer = model.decoder.layers[0]
    layer.__class__ = type("Scaled", (type(layer),), {"residual_connection": lambda _, x, y: x - y})


def own_softmax(model):
    model.get_normalized_probs = lambda output, **_: (2 * output[0]).log_softmax(2)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (add_hook, "decoder.layers.0.fc1 has a forward hook"),
        (replace_forward, "decoder.layers.1.fc2 has its own forward"),
        (subclass_layer, "decoder.layers.0 is a Scaled"),
        (own_softmax, "it has its own get_normalized_probs"),
    ],
)
def test_a_changed_model_takes_the_generic_engine_with_one_line(zoo, caplog, change, reason):
    task, models = zoo.load("postnorm")
    generator = build(task, models)
    generator(zoo.sample())
    change(models[0])
    stock = decode(task, models, zoo.sample(), generator="stock")
    for _ in range(2):
        assert_same(generator(zoo.sample()), stock)
    assert caplog.messages.count(f"model 1 runs on the generic engine: {reason}") == 1


def test_a_changed_encoder_runs_as_it_is_in_front_of_the_fast_decoder(zoo):
    task, models = zoo.load("postnorm")
    generator = build(task, models, engine="fast")
    before = generator(zoo.sample())
    assert fast_model(models[0]).encoder is not None
    models[0].encoder.layers[0].fc1.register_forward_hook(lambda module, inputs, output: -output)
    assert texts(generator(zoo.sample())) != texts(before)
    assert_same(generator(zoo.sample()), decode(task, models, zoo.sample(), generator="stock"))


def test_a_source_may_bring_its_own_embeddings(zoo):
    task, models = zoo.load("postnorm")
    sample = zoo.sample()
    torch.manual_seed(0)
    sample["net_input"]["token_embeddings"] = torch.randn(20, 10, 24) / 5
    assert_same(decode(task, models, sample), decode(task, models, sample, generator="stock"))


def test_a_source_past_the_learned_positions_is_refused(zoo):
    with pytest.raises(fairseq_plugin.UsageError, match="longer than the model's 1024 positions"):
        decode(*zoo.load("prenorm"), {"net_input": {"src_tokens": torch.full((1, 1025), 5)}})


def test_autocast_and_training_mode_take_the_generic_engine(zoo, caplog):
    task, models = zoo.load("postnorm")
    generator = build(task, models)
    with torch.autocast("cpu"):
        assert len(generator(zoo.sample())) == 20
    assert "generic engine: autocast is on" in caplog.text
    models[0].decoder.train()
    assert texts(generator(zoo.sample())) != texts(generator(zoo.sample()))


@pytest.mark.parametrize("option", ["c_attn", "attn_ln", "ffn_layernorm", "w_resid"])
def test_each_normformer_option_is_refused_by_the_fast_engine(zoo, option):
    task, (model,) = zoo.load("lm")
    value = torch.nn.LayerNorm(4) if option.endswith(("ln", "norm")) else torch.nn.Parameter()
    setattr(model.decoder.layers[1], option, value)
    with pytest.raises(fairseq_plugin.UsageError, match=f"layers.1 uses {option}"):
        build(task, [model], engine="fast")
