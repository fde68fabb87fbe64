"""Guided search on tiny real models, and through the commands. test_search.py has the oracles."""

import json
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from fairseq.token_generation_constraints import pack_constraints
from fairseq.utils import move_to_cuda
from zoo import WORDS, assert_same, build, decode, texts

from fairseq_plugin import UsageError
from fairseq_plugin.formats.lattices import read_lattices
from fairseq_plugin.options import GenerationOptions
from fairseq_plugin.text.constraints import Constraints

RECORDS = [
    {"constraints": ["w3 w4", "p1@@ w2"], "avoid": ["w5", "w6 w7"]},
    {},
    {"target_prefix": "w9 w9", "constraints": ["w1"], "max_output_length": 5},
    {"avoid": ["<s> w0", "w1 </s>", "p0w2"], "restrict_lexicon": "few"},
    {"constraints": ["w8", "w8"], "restrict_lexicon": "few"},
]
STYLES = [
    {},
    {"search_style": "sockeye", "length_penalty_beta": 5.0, "brevity_penalty_type": "constant"},
    {"search_style": "caffe2", "num_steps": 9, "post_eos_penalty": -2.0},
    {"generator": "greedy"},
    {"sampling": True, "sampling_topk": 6, "sampling_topp": 0.9},
]


@pytest.fixture
def files(tmp_path):
    contents = {
        "lexicon": "".join(
            f"{source}\t{WORDS[(3 * number + rank) % 20]}\t{-rank}\n"
            for number, source in enumerate(WORDS)
            for rank in range(4)
        ),
        "few": "w0\nw1\nw2\np0@@\n",
        "rewards": "w2 0.5\nw10 -1\nw11 -inf\n",
        "avoid": "w12\nw0 w0\nw4\n",
    }
    for name, text in contents.items():
        (tmp_path / name).write_text(text)
    return {name: str(tmp_path / name) for name in contents}


def every_file(files):
    shortlist = f"{files['lexicon']},few={files['few']}"
    lists = {"word_rewards": files["rewards"], "avoid_list": files["avoid"]}
    return {"shortlist": shortlist, "shortlist_topk": 3, "ban_unk": True, "beam": 3, **lists}


def guided_sample(zoo, rows):
    return {**zoo.sample(rows), "records": (RECORDS * 4)[rows]}


def seeded(task, models, sample, **flags):
    torch.manual_seed(0)
    return decode(task, models, sample, **flags)


def words(zoo, hypothesis):
    return zoo.dictionary.string(hypothesis["tokens"], "subword_nmt")


@pytest.mark.parametrize("style", STYLES, ids=str)
def test_all_at_once_on_both_engines_and_at_any_batch(zoo, files, style):
    task, models = zoo.load("postnorm:prenorm")
    flags = every_file(files) | style | {"no_repeat_ngram_size": 3}
    batches = [slice(10), slice(3, 4), slice(6, 7), slice(5, 10)]
    whole = seeded(task, models, guided_sample(zoo, batches[0]), **flags)
    for row in (0, 5):
        for hypothesis in whole[row]:
            line = f" {words(zoo, hypothesis)} "
            assert all(phrase in line for phrase in (" w3 w4 ", " p1w2 "))
            assert not any(phrase in line for phrase in (" w5 ", " w6 w7 ", " w12 ", "w11 "))
    assert all(words(zoo, each).count("w8") >= 2 for each in whole[4])
    assert all(words(zoo, each).startswith("w9 w9") for each in whole[2])
    assert max(len(zoo.dictionary.string(each["tokens"]).split()) for each in whole[2]) <= 5

    assert_same(
        seeded(task, models, guided_sample(zoo, batches[0]), engine="generic", **flags), whole
    )
    for rows in batches[1:]:
        assert_same(seeded(task, models, guided_sample(zoo, rows), **flags), whole[rows])


@pytest.mark.parametrize("engine", ["fast", "generic"])
def test_a_shortlist_is_a_model_with_only_those_outputs(zoo, files, engine):
    task, models = zoo.load("postnorm")
    flags = {"min_len": 3, "no_repeat_ngram_size": 2}
    found = decode(task, models, zoo.sample(), shortlist=files["few"], engine=engine, **flags)
    bias = torch.full((24,), -torch.inf)
    bias[[0, 1, 2, 3, *map(zoo.dictionary.index, ["w0", "w1", "w2", "p0@@"])]] = 0
    models[0].decoder.output_projection.bias = torch.nn.Parameter(bias)
    assert_same(found, decode(task, models, zoo.sample(), generator="stock", **flags))


def test_a_lexicon_gives_each_sentence_its_own_words(zoo, files):
    flags = {"shortlist": files["lexicon"], "shortlist_topk": 1}
    for line, outputs in zip(
        zoo.lines["xx"], texts(decode(*zoo.load("postnorm"), zoo.sample(), **flags)), strict=True
    ):
        own = {4 + 3 * WORDS.index(word) % 20 for word in line.split()}
        assert {token for output in outputs for token in output} <= own | {0, 2, 3}


def test_match_source_len_finds_stocks_best(zoo):
    task, models = zoo.load("postnorm")
    for row in (0, 9, 19):
        sample, flags = zoo.sample(slice(row, row + 1)), {"match_source_len": True}
        (ours,), (theirs,) = (
            decode(task, models, sample, generator=g, **flags) for g in ("beam", "stock")
        )
        assert_same([ours[:1]], [theirs[:1]])
        assert {len(each["tokens"]) for each in ours} == {sample["net_input"]["src_tokens"].size(1)}


def test_fairseqs_packed_constraints_ordered_or_not(zoo):
    task, models = zoo.load("postnorm")
    packed = pack_constraints([[torch.tensor([9]), torch.tensor([5, 6])]] * 20)

    def in_order(representation):
        generator = build(task, models, constraints=representation)
        results = generator.generate(models, zoo.sample(), constraints=packed)
        lines = [f" {words(zoo, each)} " for hypotheses in results for each in hypotheses]
        assert all("w5 " in line and "w1 w2 " in line for line in lines)
        return ["w1 w2 " in line.partition("w5 ")[2] for line in lines]

    assert all(in_order("ordered"))
    assert not all(in_order("unordered"))


def test_without_a_commands_seed_each_call_draws_new_samples(zoo):
    task, models = zoo.load("postnorm")
    first = texts(seeded(task, models, zoo.sample(), sampling=True))
    assert texts(decode(task, models, zoo.sample(), sampling=True)) != first
    assert texts(seeded(task, models, zoo.sample(), sampling=True)) == first


def test_a_changed_file_is_read_again(zoo, tmp_path):
    task, models = zoo.load("postnorm")
    for word in ("w1", "w2 \n"):
        (tmp_path / "list").write_text(word)
        found = texts(decode(task, models, zoo.sample(), shortlist=str(tmp_path / "list")))
        tokens = {token for outputs in found for output in outputs for token in output}
        assert tokens - {0, 2, 3} == {zoo.dictionary.index(word.strip())}


@pytest.fixture
def translate(zoo, run, tmp_path):
    def run_on(records, *flags, model="postnorm", failures=0):
        lines = (json.dumps({"text": "w1 w2 w3", **record}) for record in records)
        (tmp_path / "in.jsonl").write_text("\n".join(lines))
        paths = ["--input-file", tmp_path / "in.jsonl", "--output-file", tmp_path / "out.jsonl"]
        with pytest.raises(UsageError, match=f"^{failures} of") if failures else nullcontext():
            run("generate", zoo.data, "--path", zoo.path(model), "--max-len-b", 8, *paths, *flags)
        return list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))

    return run_on


def test_a_line_that_asks_the_impossible_is_named_and_the_others_are_decoded(
    translate, files, caplog
):
    causes = {
        "the unknown word 'nope'": {"constraints": ["w1 nope"]},
        "the unknown word '</s>'": {"target_prefix": "</s>"},
        "9 tokens do not fit the length limit of 8": {"constraints": ["w1 w2 w3"] * 3},
        "2 tokens do not fit the length limit of 1": {
            "target_prefix": "w1 w2",
            "max_output_length": 1,
        },
        "restrict_lexicon 'many' is unknown (--shortlist names few)": {"restrict_lexicon": "many"},
        "avoid must be a string or a list of strings": {"avoid": [1]},
        "max_output_length '3' is not a whole number": {"max_output_length": "3"},
    }
    *failed, last = translate(
        [*causes.values(), {}], "--shortlist", f"few={files['few']}", failures=7
    )
    for number, (cause, line) in enumerate(zip(causes, failed, strict=True), 1):
        assert line["translation"] == ""
        assert cause in line["error"]
        assert f"in.jsonl, line {number}: {line['error']}" in caplog.text
    assert last == {**translate([{}], "--shortlist", files["few"])[0], "id": len(causes)}


def test_a_phrase_that_is_required_and_avoided_stays_required(translate, files, caplog):
    records = [{"constraints": ["w1 w12"], "avoid": ["w1", "nope"]}, {"target_prefix": "w1"}]
    first, second = translate(records, "--avoid-list", files["avoid"], "--nbest", 5)
    assert "w1 w12" in first["translation"]
    assert all("w12" not in each["translation"].split() for each in second["nbest"])
    for phrase in ("w1", "w12"):
        assert f"line 1: '{phrase}' is both required and avoided" in caplog.text
    assert "line 1: 'nope' has an unknown word" in caplog.text


def test_a_prefix_and_a_start_anchor_come_after_the_language_tag(translate):
    task = "--task translation_multi_simple_epoch --lang-pairs xx-yy --langs xx,yy -s xx -t yy"
    flags = [*task.split(), "--decoder-langtok", "--encoder-langtok", "src"]
    plain, prefixed = translate([{}, {"target_prefix": "w7"}], *flags, model="multilingual")
    assert prefixed["translation"].startswith("w7 ")
    first = plain["translation"].replace("@@ ", "").split()[0]
    (avoided,) = translate([{"avoid": [f"<s> {first}"]}], *flags, model="multilingual")
    assert avoided["translation"].replace("@@ ", "").split()[:1] != [first]


def test_guidance_is_refused_where_it_would_be_lost(translate):
    with pytest.raises(UsageError, match=r"line 2: .*avoid.* needs the plugin's beam search"):
        translate([{}, {"avoid": ["w1"]}], "--generator", "stock")


def test_samples_are_the_same_at_any_batch_size_and_shard_count(translate):
    def samples(*flags):
        lines = translate([{}] * 6, "--sampling", "--beam", 2, "--nbest", 2, *flags)
        return [[each["translation"] for each in line["nbest"]] for line in lines]

    whole = samples("--seed", 5)
    assert len(set(map(tuple, whole))) == 6
    assert (
        samples("--seed", 5, "--batch-size", 1, "--num-shards", 2, "--shard-id", 1) == whole[1::2]
    )
    assert samples("--seed", 6) != whole


@pytest.mark.parametrize("model", ["postnorm", "lstm"])
def test_the_lattice_file_holds_the_best_path(translate, tmp_path, model):
    flags = ["--search-style", "caffe2", "--num-steps", 4, "--beam", 3]
    path = str(tmp_path / "lattices.jsonl")
    lines = translate([{}, {"text": "w4"}], *flags, "--lattice-file", path, model=model)
    lattices = sorted(read_lattices(path), key=lambda lattice: lattice.number)
    for line, lattice, width in zip(lines, lattices, (4, 2), strict=True):
        assert lattice.attention.shape == (5, 3, width)
        assert lattice.attention[1:].sum(2) == pytest.approx(1, abs=1e-4)
        best = [row[slot] for row, slot in zip(lattice.tokens, lattice.best_path(), strict=False)]
        assert [each for each in best if each not in ("<s>", "</s>")] == line["translation"].split()


def test_interactive_names_a_phrases_unknown_word(zoo, run, tmp_path, caplog, capsys):
    (tmp_path / "in").write_text("w1 w2\tw3 nope\nw1 w2\tw3 w4\tw0\n")
    flags = ["--path", zoo.path("postnorm"), "--input", tmp_path / "in", "--max-len-b", 8]
    with pytest.raises(UsageError, match="1 of 2 lines failed"):
        run("interactive", zoo.data, *flags, "--constraints", "--buffer-size", 2)
    lines = capsys.readouterr().out.splitlines()
    first, second = (line.split("\t")[2] for line in lines if line.startswith("D-"))
    assert "line 1: the required phrase 'w3 nope' has the unknown word 'nope'" in caplog.text
    assert first == ""
    assert "w0" in second.partition("w3 w4")[2]


@pytest.mark.parametrize("flags", [{"match_source_len": True}, {"sampling": True, "max_len_b": 3}])
def test_a_phrase_that_is_forced_late_still_starts_a_word(zoo, flags):
    task, models = zoo.load("postnorm")
    bias = torch.tensor([6.0 * symbol.endswith("@@") for symbol in zoo.dictionary.symbols])
    bias[zoo.dictionary.bos()] = -99  # a trained model never writes it, and text leaves it out
    models[0].decoder.output_projection.bias = torch.nn.Parameter(bias)
    sample = {**zoo.sample(), "records": [{"constraints": ["w3"], "max_output_length": 30}] * 20}
    results = seeded(task, models, sample, **flags)
    assert all("w3" in words(zoo, each).split() for found in results for each in found)
    if "match_source_len" in flags:
        lengths = [len(found[0]["tokens"]) for found in results]
        assert lengths == sample["net_input"]["src_lengths"].tolist()


def test_a_sample_gets_its_phrases_where_it_would_have_ended(zoo):
    task, models = zoo.load("postnorm")
    models[0].decoder.output_projection.bias = torch.nn.Parameter(torch.eye(24)[2] * 50)
    sample = {**zoo.sample(slice(1)), "records": [{"constraints": ["w3 w4", "w5"]}]}
    assert texts(seeded(task, models, sample, sampling=True, min_len=0, beam=2)) == [
        [[7, 8, 9, 2]] * 2
    ]


def test_an_unprinted_token_never_joins_a_phrase_to_the_word_before(zoo):
    task, models = zoo.load("postnorm")
    known = zoo.dictionary
    favoured = torch.eye(24)[[known.bos(), known.index("p0@@")]].sum(0)
    models[0].decoder.output_projection.bias = torch.nn.Parameter(favoured * 50)
    torch.nn.init.zeros_(models[0].decoder.output_projection.weight)
    sample = {**zoo.sample(slice(1)), "records": [{"constraints": ["w3"]}]}
    for flags in ({"sampling": True}, {}):
        (found,) = texts(seeded(task, models, sample, beam=8, **flags))
        for tokens in found:
            assert "w3" in known.string(torch.tensor(tokens), "subword_nmt").split()


def test_scripts_may_still_change_a_samplers_search(zoo):
    task, models = zoo.load("postnorm")
    generator = build(task, models, sampling=True, beam=3)
    generator.search.sampling_topk = 1
    greedy = texts(decode(task, models, zoo.sample(), beam=1))
    assert texts(generator.generate(models, zoo.sample())) == [each * 3 for each in greedy]


def test_where_a_space_is_part_of_a_token_phrases_get_it(zoo):
    encoding = SimpleNamespace(encode_target={"dog": "w1", " dog": "w2"}.get, space=" ")
    guide = Constraints(zoo.load("postnorm")[0], GenerationOptions(), 2, (), encoding)
    assert guide.forms("dog") == [("w1",), ("w2",)]
    assert guide.forms("<s> dog") == [("<s>", "w1")]
    assert [guide.tokens("dog", "", within) for within in (False, True)] == [(5,), (6,)]


def test_mbarts_text_ends_before_its_language_tag(zoo):
    task, models = zoo.load("mbart")
    size = len(task.target_dictionary)
    models[0].decoder.output_projection.bias = torch.nn.Parameter(torch.eye(size)[2] * 50)
    records = [{"constraints": ["w3"], "avoid": ["w3 </s>"]}]
    ((best, *_),) = texts(decode(task, models, {**zoo.sample(slice(1)), "records": records}))
    text = best[: best.index(2)]
    assert 7 in text[:-1]


@pytest.mark.gpu
@pytest.mark.parametrize("style", STYLES, ids=str)
def test_a_gpu_gives_what_a_cpu_gives(zoo, files, replays, style):
    task, models = zoo.load("postnorm:prenorm")
    flags = every_file(files) | style | {"no_repeat_ngram_size": 3}
    expected = seeded(task, models, guided_sample(zoo, slice(10)), **flags)
    models = [model.cuda() for model in models]
    for rows in (slice(10), slice(3, 4), slice(5, 10)):
        found = seeded(task, models, move_to_cuda(guided_sample(zoo, rows)), **flags)
        assert_same(found, expected[rows], tolerance=1e-3)
    assert replays
