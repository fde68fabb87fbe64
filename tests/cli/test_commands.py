"""fairseq-generate and fairseq-interactive: the lines that people's scripts read."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from fairseq.data import data_utils
from fairseq.dataclass.configs import CheckpointConfig

from fairseq_plugin.cli import user_dir
from fairseq_plugin.kernels import native
from fairseq_plugin.loading import checkpoints, quick_load

DECIMAL = re.compile(r"-?\d+\.\d+(?:e-?\d+)?")
REFINE = "--task translation_lev --iter-decode-max-iter 3 --print-step --retain-iter-history"
MULTILINGUAL = "--task translation_multi_simple_epoch --lang-pairs xx-yy --langs xx,yy -s xx -t yy"
MULTILINGUAL += " --decoder-langtok --encoder-langtok src"
SHORT = ("--max-len-b", 12)


def assert_same_lines(ours, stock):
    ours, stock = ([line for line in each if not line.startswith("W-")] for each in (ours, stock))
    assert len(stock) > 20
    assert [DECIMAL.sub("#", line) for line in ours] == [DECIMAL.sub("#", line) for line in stock]
    numbers = [list(map(float, DECIMAL.findall(" ".join(each)))) for each in (ours, stock)]
    assert numbers[0] == pytest.approx(numbers[1], abs=3e-4)


def column(lines, letter, index=-1):
    fields = [line.split("\t") for line in lines if line.startswith(f"{letter}-")]
    return {int(each[0][2:]): each[index] for each in reversed(fields)}


@pytest.mark.parametrize(
    ("names", "flags"),
    [
        ("postnorm", "--nbest 3 --batch-size 8"),
        ("postnorm", "--remove-bpe --unkpen -3 --prefix-size 3 --nbest 5"),
        ("postnorm", "--scoring sacrebleu --remove-bpe --tokenizer space"),
        ("postnorm:lstm", "--print-alignment --nbest 2 --batch-size 1"),
        ("prenorm", "--print-alignment soft"),
        ("mbart", "--task translation_from_pretrained_bart --langs xx,yy -s xx -t yy"),
        ("multilingual", MULTILINGUAL),
        ("postnorm", "--diverse-beam-groups 5"),
        ("postnorm", "--sampling --nbest 5 --seed 3 --generator stock"),
        ("postnorm", "--score-reference"),
        # A draft that stops early keeps its masks in stock, and not here.
        ("cmlm", f"{REFINE} --iter-decode-with-beam 3 --iter-decode-force-max-iter"),
        *((name, REFINE) for name in ("nat", "iterative", "crf", "insertion", "levenshtein")),
    ],
)
def test_generate_prints_what_stock_prints(zoo, run, names, flags):
    arguments = ["generate", zoo.data, "--path", zoo.path(names), *SHORT, *flags.split()]
    ours, stock = run(*arguments), run(*arguments, stock=True)
    assert stock[-1].startswith("Generate test with beam=5: BLEU")
    if "--score-reference" in flags:  # stock's BLEU is that of the references against themselves
        assert ours.pop().startswith("Perplexity of the references: ")
        stock.pop()
    if "sacrebleu" in flags:
        assert ours.pop(-2).startswith("BLEU|nrefs:1|case:mixed|eff:no|tok:13a|")
    assert_same_lines(ours, stock)


@pytest.mark.parametrize(
    "flags", ["", "--buffer-size 7 --batch-size 3 --nbest 2 --remove-bpe --print-alignment"]
)
def test_interactive_prints_what_stock_prints(zoo, run, flags):
    arguments = ["interactive", zoo.data, "--path", zoo.path("postnorm"), "--input", zoo.input]
    arguments += [*SHORT, *flags.split()]
    assert_same_lines(run(*arguments), run(*arguments, stock=True))


@pytest.mark.parametrize("command", ["generate", "interactive"])
def test_a_non_autoregressive_checkpoint_needs_no_task(zoo, run, command):
    arguments = [command, zoo.data, "--path", zoo.path("cmlm:postnorm"), "--print-alignment"]
    arguments += ["--input", zoo.input] * (command == "interactive")
    arguments += [
        "--iter-decode-with-beam",
        "3",
        "--nbest",
        "2",
        "--iter-decode-with-external-reranker",
    ]
    lines = run(*arguments)
    assert_same_lines(lines, run(*arguments, "--task", "translation_lev"))
    for number, text in column(lines, "H").items():
        assert len(column(lines, "A")[number].split()) == len(text.split())


def test_interactive_constraints_can_go_to_stock(zoo, run, tmp_path):
    (tmp_path / "in").write_text("".join(f"{line}\tw3 w4\n" for line in zoo.lines["xx"][:6]))
    arguments = ["interactive", zoo.data, "--path", zoo.path("postnorm"), "--constraints", *SHORT]
    arguments += ["--input", tmp_path / "in"]
    assert_same_lines(run(*arguments), run(*arguments, stock=True))


@pytest.fixture
def generate(zoo, run):
    return lambda *flags: run("generate", zoo.data, "--path", zoo.path("postnorm"), *SHORT, *flags)


@pytest.fixture
def interact(zoo, run, tmp_path):
    def type_in(text, *flags):
        (tmp_path / "typed").write_bytes(text.encode())
        path = zoo.path("postnorm")
        return run(
            "interactive", zoo.data, "--path", path, "--input", tmp_path / "typed", *SHORT, *flags
        )

    return type_in


def test_the_translated_line_counts_sentences_and_tokens(generate, caplog):
    tokens = sum(len(scores.split()) for scores in column(generate(), "P").values())
    pattern = rf"Translated 20 sentences \({tokens} tokens\) in [\d.]+s"
    assert re.search(pattern + r" \([\d.]+ sentences/s, [\d.]+ tokens/s\)", caplog.text)


def test_quiet_and_results_path(generate, tmp_path):
    lines = generate()
    assert generate("--quiet") == lines[-1:]
    assert generate("--results-path", tmp_path / "out") == []
    assert (tmp_path / "out" / "generate-test.txt").read_text().splitlines() == lines


def test_shards_divide_the_work_and_keep_their_own_files(generate, tmp_path):
    for shard in range(3):
        generate("--num-shards", 3, "--shard-id", shard, "--results-path", tmp_path)
    files = [tmp_path / f"generate-test.shard{shard}.txt" for shard in range(3)]
    shards = [column(file.read_text().splitlines(), "H") for file in files]
    assert [len(shard) for shard in shards] == [7, 7, 6]
    assert {key: line for shard in shards for key, line in shard.items()} == column(generate(), "H")


def test_a_last_batch_is_kept_where_fairseq_would_drop_it(generate, monkeypatch):
    batch_by_size = data_utils.batch_by_size

    def as_in_git_main(*args, required_batch_size_multiple, **kwargs):
        batches = batch_by_size(*args, **kwargs)
        return batches[:-1] if len(batches[-1]) % required_batch_size_multiple else batches

    monkeypatch.setattr(data_utils, "batch_by_size", as_in_git_main)
    assert len(column(generate("--batch-size", 8), "H")) == 20


@pytest.mark.parametrize("flag", ["--fp16", "--bf16"])
def test_half_precision_on_a_cpu_is_the_nearest_fast_route(generate, flag, caplog):
    exact, rough = (column(generate("--max-len-b", 1, *more), "H", 1) for more in ([], [flag]))
    errors = [abs(float(exact[number]) - float(rough[number])) for number in exact]
    assert (max(errors) > 1e-5) == ("precision: int16" in caplog.text) == native.is_available()
    assert max(errors) < 0.01
    generic = column(generate("--max-len-b", 1, "--engine", "generic", flag), "H", 1)
    assert [float(generic[n]) for n in exact] == pytest.approx([*map(float, exact.values())], 1e-5)
    assert "precision: fp32 (half precision would be slower on a CPU)" in caplog.text


@pytest.mark.skipif(not native.is_available(), reason="needs the native kernels")
@pytest.mark.parametrize("names", ["postnorm", "postnorm:lstm"])
def test_int8_is_applied_and_ignores_the_batch(zoo, generate, names):
    int8 = ("--cpu", "--quantize", "int8")
    exact, rough, alone = (
        column(generate("--path", zoo.path(names), "--max-len-b", 1, *more), "H", 1)
        for more in ([], int8, [*int8, "--batch-size", 1])
    )
    assert 1e-4 < max(abs(float(exact[n]) - float(rough[n])) for n in exact) < 0.2
    assert max(abs(float(alone[n]) - float(rough[n])) for n in rough) < 1e-5


def test_print_step_works_with_a_beam(generate):
    lines = generate("--print-step")
    assert column(lines, "I") == {n: str(len(p.split())) for n, p in column(lines, "P").items()}


def test_interactive_applies_the_language_model(zoo, generate, interact):
    flags = ("--lm-path", zoo.path("lm"), "--lm-weight", 0.7)
    fused = column(generate(*flags), "H")
    assert fused != column(generate(), "H")
    assert column(interact(zoo.input.read_text(), *flags), "H") == fused


def test_interactive_takes_a_prefix_from_after_a_tab(interact):
    lines = interact("w1 w2\tw7 w8 w9\nw1 w2\nw3\tw5\n", "--prefix-size", 2, "--buffer-size", 3)
    found = column(lines, "H")
    assert found[0].startswith("w7 w8")
    assert found[1] == column(interact("w1 w2\n"), "H")[0]
    assert found[2].startswith("w5")


def test_a_prefix_follows_the_language_tag(zoo, run, tmp_path):
    (tmp_path / "typed").write_text("w1 w2\tw7 w8\n")
    flags = ["--path", zoo.path("multilingual"), *MULTILINGUAL.split(), "--max-len-b", 3]
    lines = run("interactive", zoo.data, *flags, "--input", tmp_path / "typed", "--prefix-size", 2)
    assert column(lines, "H")[0] == "w7 w8"
    assert len(column(lines, "P")[0].split()) == 4  # with the tag and EOS


def test_a_language_model_on_a_task_with_no_dataclass(zoo, run):
    flags = "--task multilingual_translation --lang-pairs xx-yy -s xx -t yy --lm-weight 0.5"
    arguments = ["generate", zoo.data, "--path", zoo.path("pairs"), "--lm-path", zoo.path("lm")]
    arguments += [*SHORT, *flags.split()]
    assert_same_lines(run(*arguments), run(*arguments, stock=True))


def test_interactive_reads_a_bom_and_crlf_and_answers_blank_lines(interact):
    clean = interact("w1 w2\n\nw3\n")
    saved = interact("\ufeffw1 w2\r\n\r\nw3")
    assert len(column(clean, "H")) == 3
    assert [column(saved, letter) for letter in "SH"] == [column(clean, letter) for letter in "SH"]


def test_replace_unk_copies_or_looks_up_the_aligned_word(interact, tmp_path):
    flags = ("--unkpen", -20, "--max-len-b", 3)
    line = "Köln w1 Ulm\n"
    aligned = column(interact(line, *flags, "--print-alignment"), "A")[0].split()
    expected = [line.split()[int(pair.split("-")[0])] for pair in aligned]
    assert column(interact(line, *flags, "--replace-unk"), "H")[0].split() == expected
    (tmp_path / "words").write_bytes("\ufeffKöln\tCologne\r\n\r\n".encode())
    found = interact("Köln\n", *flags, "--replace-unk", tmp_path / "words")
    assert column(found, "H")[0] == "Cologne Cologne Cologne"


def test_replace_unk_on_a_raw_dataset(zoo, run, tmp_path):
    data = zoo.copy_of_data(tmp_path)
    (data / "raw.xx-yy.xx").write_text("Ulm\n")
    (data / "raw.xx-yy.yy").write_text("Ulm Ulm\n")
    flags = "--gen-subset raw --dataset-impl raw --unkpen -20 --max-len-b 2 --replace-unk"
    flags += " --truncate-source"
    lines = run("generate", data, "--path", zoo.path("lstm"), *flags.split())
    assert [column(lines, letter)[0] for letter in "STH"] == ["Ulm", "Ulm Ulm", "Ulm Ulm"]


@pytest.mark.parametrize(
    ("flags", "line"),
    [
        ("--score-reference --lenpen 2", "--lenpen, --max-len-b: no effect with --score-reference"),
        ("--iter-decode-max-iter 3", "--iter-decode-max-iter: no effect in a beam search"),
        ("--retain-iter-history", "--retain-iter-history: no effect in a beam search"),
        ("--lm-weight 0.5", "--lm-weight: no effect without --lm-path"),
        ("--rerank-weight 0.5", "--rerank-weight: no effect without a reranker"),
        ("--amp", "--amp: no effect in decoding"),
        ("--max-len-a 0.1 --max-len-b 0 --min-len 5", "--min-len: no effect on a sentence"),
        ("--nbest 7", "--nbest 7: a beam of 5 gives no more"),
        ("--eos-token w1", "--eos-token: no effect"),
        ("--retain-dropout", "generic engine: decoder.dropout_module retains dropout"),
        ("--distributed-world-size 4", "decodes and scores only share 0"),
    ],
)
def test_no_flag_is_silently_ignored(generate, caplog, flags, line):
    generate("--batch-size", 8, *flags.split())
    assert sum(line in message for message in caplog.messages) == 1


def real_generate(zoo, *flags, module=False):
    start = [Path(sys.executable).with_name("fairseq-generate")]
    start = [sys.executable, "-m", "fairseq_cli.generate"] if module else start
    words = [*start, zoo.data, "--path", zoo.path("postnorm"), "--cpu", *SHORT, *flags]
    return subprocess.run(list(map(str, words)), capture_output=True, text=True)


def test_the_real_command_with_and_without_the_user_dir(zoo):
    ours = real_generate(zoo, "--user-dir", user_dir(), "--engine", "fast")
    assert "| fairseq_cli.generate | Translated 20 sentences" in ours.stderr + ours.stdout
    assert_same_lines(
        *(
            [line for line in each.stdout.splitlines() if " | " not in line]
            for each in (ours, real_generate(zoo))
        )
    )


def test_hydra_keys_equal_the_flags(zoo, run, tmp_path):
    path = zoo.path("postnorm:prenorm")
    keys = [f"task.data={zoo.data}", f"common_eval.path='{path}'", "common.cpu=true"]
    keys += ["decoder=beam", "generation.max_len_b=12", "generation.ensemble_weights=[3,1]"]
    keys += ["generation.ensemble_mode=logprobs", "generation.print_alignment=hard"]
    command = Path(sys.executable).with_name("fairseq-hydra-generate")
    lines = subprocess.check_output([command, *keys], text=True, cwd=tmp_path).splitlines()
    flags = ["--ensemble-weights", "3,1", "--ensemble-mode", "logprobs", "--print-alignment"]
    expected = run("generate", zoo.data, "--path", path, *SHORT, *flags)
    assert_same_lines([line for line in lines if " | " not in line], expected)
    assert not list(tmp_path.iterdir())


def test_one_call_enables_it_from_another_user_dir_and_errors_are_one_line(zoo, tmp_path):
    (tmp_path / "user_dir").mkdir()
    (tmp_path / "user_dir/__init__.py").write_text("import fairseq_plugin\nfairseq_plugin.enable()")
    result = real_generate(zoo, "--user-dir", tmp_path / "user_dir", "--path", "no.pt", module=True)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1] == "error: there is no checkpoint at no.pt"
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("name", ["bart", "prenorm", "fconv", "adaptive"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_quick_loading_gives_the_same_model_and_draws_no_weights(zoo, tmp_path, name, dtype):
    state = torch.load(zoo.path(name))
    state["model"] = {key: value.to(dtype) for key, value in state["model"].items()}
    torch.save(state, path := str(tmp_path / "model.pt"))

    def load(quickly):
        torch.manual_seed(0)
        weights = checkpoints._load(path, CheckpointConfig(), {}, quickly=quickly)[0].state_dict()
        return {key: each for key, each in weights.items() if "_float" not in key}, torch.rand(1)

    (quick, drawn), (usual, drawn_later) = load(True), load(False)
    torch.testing.assert_close(quick, usual, atol=0, rtol=0)
    assert drawn != drawn_later


def test_someone_elses_model_is_loaded_as_fairseq_would(zoo, monkeypatch):
    def drawn_after(quickly):
        torch.manual_seed(0)
        checkpoints._load(path, CheckpointConfig(), {}, quickly=quickly)
        return torch.rand(1)

    path = zoo.path("postnorm")
    monkeypatch.setitem(quick_load.MODEL_REGISTRY, "mine", type("Mine", (), {}))
    assert drawn_after(True) == drawn_after(False)
