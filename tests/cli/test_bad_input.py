"""Bad files and flags are named before any decoding, and untidy files read as clean ones."""

from pathlib import Path

import pytest
import torch
from fairseq.data import Dictionary
from job_runs import intercept

from fairseq_plugin import UsageError


@pytest.fixture
def refused(zoo, run, monkeypatch):
    intercept(monkeypatch, lambda *_: pytest.fail("decoding began"))

    def message(*flags, data=zoo.data, command="generate"):
        with pytest.raises(UsageError) as caught:
            run(command, data, "--path", zoo.path("postnorm"), *flags)
        return str(caught.value)

    return message


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--generator nope", "--generator nope is not one of auto, beam"),
        ("--engine turbo", "--engine turbo is not one of auto, fast, generic"),
        ("--beam 0", "--beam must be greater than 0"),
        ("--temperature 0", "--temperature must be greater than 0"),
        ("--lenpen nan", "--lenpen must be a number"),
        ("--min-len 9 --max-len-b 8", "--min-len 9 is more than --max-len-b 8"),
        ("--min-len 2000 --max-len-a 1", "--min-len 2000 is more than the model's limit of 1023"),
        ("--fp16 --bf16", "--fp16 cannot be combined with --bf16"),
        ("--sampling --diversity-rate 1", "--sampling and --diversity-rate are different searches"),
        ("--sampling", "--sampling needs --nbest to equal --beam"),
        ("--sampling --nbest 5 --sampling-topk 99", "--sampling-topk is more than the 24 tokens"),
        ("--sampling-topk 3", "--sampling-topk needs --sampling"),
        ("--diverse-beam-groups 2", "--beam 5 is not a multiple of --diverse-beam-groups 2"),
        ("--constraints", "--constraints reads phrases from fairseq-interactive's input"),
        ("--generator beam --score-reference", "--generator beam does not cover --score-reference"),
        ("--generator stock --engine fast", "fairseq's own generator has no --engine"),
        ("--diversity-rate 1 --search-style sockeye", "--search-style are different searches"),
        ("--diversity-rate 1 --generator greedy", "--diversity-rate needs --generator beam"),
        ("--sampling-epsilon 0.02", "--sampling-epsilon needs --sampling"),
        ("--sampling --nbest 5 --sampling-epsilon 2", "must be less than 1"),
        ("--allowed-outputs nowhere", "cannot read nowhere"),
        ("--generator stock --ban-unk", "fairseq's own generator has no --ban-unk"),
        ("--generator greedy --search-style sockeye", "--search-style needs --generator beam"),
        ("--post-eos-penalty -1", "--post-eos-penalty needs --search-style caffe2"),
        ("--search-style caffe2 --num-steps 5000", "more than the model's 1024 positions"),
        ("--shortlist-topk -1", "--shortlist-topk cannot be negative"),
        ("--shortlist nowhere", "cannot read nowhere"),
        ("--start-token nope", "--start-token nope is not in the dictionary"),
        ("--quantize int8 --engine generic", "--quantize int8 needs a model on the fast engine"),
        ("--ensemble-weights 1,2", "2 number(s) for 1 model(s)"),
        ("--ensemble-weights x", "--ensemble-weights x is not a list of numbers"),
        ("--ensemble-weights 0", "not all zero"),
        ("--num-shards 2 --shard-id 2", "--shard-id 2 must be at least 0 and below --num-shards 2"),
        ("--replace-unk", "--dataset-impl raw"),
        ("--model-overrides {", "--model-overrides { is not a Python dictionary"),
        ("--gen-subset nope", "cannot read the subset nope"),
        ("--max-source-positions 3", "--skip-invalid-size-inputs-valid-test"),
    ],
)
def test_flags(refused, flags, cause):
    assert cause in refused(*flags.split())


def test_models_that_do_not_suit(zoo, refused):
    lstm = refused("--path", zoo.path("postnorm:lstm"), "--engine", "fast")
    assert lstm == "--engine fast cannot run model 2: its decoder is a LSTMDecoder"
    mbart = f"--path {zoo.path('mbart')} --task translation_from_pretrained_bart --langs xx,yy"
    assert "task's generator has no --sampling" in refused(
        *mbart.split(), "--sampling", "--nbest", 5, "--generator", "stock"
    )
    assert "only fairseq-generate" in refused("--score-reference", command="interactive")
    assert "is not a language model" in refused("--lm-path", zoo.path("lstm"), "--lm-weight", 1)


RERANK = "--iter-decode-with-external-reranker"


@pytest.mark.parametrize(
    ("names", "flags", "cause"),
    [
        (
            "cmlm",
            "--nbest 3 --iter-decode-with-beam 2",
            "--nbest 3 is more than --iter-decode-with",
        ),
        ("levenshtein", "--iter-decode-with-beam 2", "Model predicts no length"),
        ("cmlm:cmlm", f"{RERANK} --iter-decode-with-beam 2", "Model: not autoregressive"),
        ("cmlm", f"{RERANK} --iter-decode-with-beam 2", "needs a last model in --path"),
        ("cmlm:postnorm", RERANK, "nothing to rerank"),
        ("cmlm:postnorm", "", f"to rerank with the last one, pass {RERANK}"),
        ("cmlm:postnorm", f"{RERANK} --rerank-mbr", "choose one"),
        ("cmlm:postnorm", f"{RERANK} --generator stock", "refinement cannot be reranked"),
        ("levenshtein", "--iter-decode-with-beam 2 --generator stock", "predicts no length"),
        ("cmlm:crf", "", "cannot form an ensemble"),
        ("cmlm", "--rerank-weight 2", "--rerank-weight must be from 0 to 1"),
        ("cmlm", "--iter-decode-max-iter -1", "cannot be negative"),
        ("cmlm", "--generator beam", "cannot run a non-autoregressive model"),
        ("postnorm", "--generator refine", "--generator refine cannot run a TransformerModel"),
        ("postnorm", "--task translation_lev", "a TransformerModel, which needs another --task"),
    ],
)
def test_refinement_and_reranking(zoo, refused, names, flags, cause):
    assert cause in refused("--path", zoo.path(names), *flags.split())


def test_a_reranker_with_another_dictionary(zoo, refused):
    message = refused("--path", zoo.path("cmlm:mbart"), RERANK, "--iter-decode-with-beam", 2)
    assert message.startswith(f"{zoo.path('mbart')} was trained with a source dictionary of 27")


def test_missing_checkpoints(zoo, refused, tmp_path):
    assert refused("--path", f"{zoo.path('lstm')}:no.pt") == "there is no checkpoint at no.pt"
    assert "stray colon" in refused("--path", f"{zoo.path('lstm')}:")
    assert (
        refused("--path", tmp_path)
        == f"there is no checkpoint in {tmp_path}: no file's name ends in .pt"
    )


def flip_a_weight(content, path):
    weights = torch.load(path, weights_only=False)["model"]["decoder.layers.0.fc1.weight"]
    place = content.index(weights.numpy().tobytes())
    return content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]


@pytest.mark.parametrize(
    "damage",
    [
        lambda content, _: b"",
        lambda content, _: content[: len(content) // 2],
        lambda content, _: content[:200] + bytes(2000) + content[2200:],
        lambda content, _: b"version https://git-lfs.github.com/spec/v1\n",
        flip_a_weight,
    ],
)
def test_damaged_checkpoints(zoo, refused, tmp_path, damage):
    path = Path(zoo.path("postnorm"))
    (tmp_path / "bad.pt").write_bytes(damage(path.read_bytes(), path))
    assert refused("--path", tmp_path / "bad.pt").startswith(f"{tmp_path / 'bad.pt'} is damaged")


def test_weights_without_fairseqs_records(refused, tmp_path):
    torch.save({"weight": torch.ones(2)}, tmp_path / "plain.pt")
    assert "not a fairseq checkpoint" in refused("--path", tmp_path / "plain.pt")


@pytest.mark.parametrize(
    ("file", "addition", "flags", "cause"),
    [
        (
            "dict.yy.txt",
            b"x 1\n",
            "",
            "target dictionary of 24 symbols, but the data folder's has 25",
        ),
        ("dict.xx.txt", b"x 1\n", "", "source dictionary of 24 symbols"),
        ("dict.xx.txt", b"x 1\n", "--path prenorm", "one joined dictionary"),
        ("dict.txt", b"x 1\n", "--lm-path lm", "dictionary of 24 symbols"),
        ("dict.yy.txt", b"countless\n", "", "dict.yy.txt, line 21: expected a token and a count"),
        ("dict.yy.txt", b"w1 1\n", "", "dict.yy.txt: Duplicate word"),
        ("dict.yy.txt", b"\xff 1\n", "", "dict.yy.txt is not UTF-8"),
    ],
)
def test_dictionaries_that_do_not_match(zoo, refused, tmp_path, file, addition, flags, cause):
    data = zoo.copy_of_data(tmp_path)
    (data / file).write_bytes((data / file).read_bytes() + addition)
    flags = [word if word.startswith("--") else zoo.path(word) for word in flags.split()]
    assert cause in refused(*flags, data=data)


def test_a_language_model_with_other_words(zoo, refused, tmp_path):
    data = zoo.copy_of_data(tmp_path)
    (data / "dict.txt").write_text((data / "dict.txt").read_text().replace("w1 ", "other "))
    assert "differs from the target" in refused("--lm-path", zoo.path("lm"), data=data)
    (data / "dict.txt").unlink()
    assert "as dict.txt" in refused("--lm-path", zoo.path("lm"), data=data)


def test_interactive_input_that_cannot_be_read(refused, tmp_path):
    (tmp_path / "latin").write_bytes(b"K\xf6ln\n")
    for name, cause in [("latin", "latin, line 1: not UTF-8"), ("absent", "absent: No such file")]:
        assert cause in refused("--input", tmp_path / name, command="interactive")


def test_a_dictionary_with_a_bom_crlf_tabs_and_blank_rows(zoo, run, tmp_path):
    data = zoo.copy_of_data(tmp_path)
    for file in data.glob("dict.*"):
        untidy = "\ufeff" + file.read_text().replace(" ", "\t").replace("\n", " \r\n\r\n")
        file.write_bytes(untidy.encode())
    flags = ("--path", zoo.path("postnorm"), "--max-len-b", 12)
    assert run("generate", data, *flags) == run("generate", zoo.data, *flags)


def test_tokens_that_are_white_space_or_numbers_keep_their_places(tmp_path):
    (tmp_path / "dict.txt").write_text("  9\n\u00a0 8\n 7\n12 6\na b 5\n<s> 4 #fairseq:overwrite\n")
    symbols = Dictionary.load(str(tmp_path / "dict.txt")).symbols
    assert symbols[4:] == [" ", "\u00a0", "", "12", "a b", "<s>"]


def test_a_mistyped_model_folder_is_named(run, tmp_path):
    with pytest.raises(UsageError, match=r"there is no checkpoint at .*en-dee"):
        run("interactive", "--path", tmp_path / "en-dee")
