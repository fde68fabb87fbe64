"""`fairseq_plugin.load`, and what it returns."""

import json
import re
import subprocess
import sys
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from job_runs import Jobs

import fairseq_plugin
from fairseq_plugin import UsageError
from fairseq_plugin.options import GenerationOptions
from fairseq_plugin.options.scopes import FAIRSEQ_SCOPES

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture
def jobs(zoo, tmp_path, capsys):
    return Jobs(zoo, tmp_path, capsys)


@pytest.fixture(scope="module")
def model(zoo):
    return fairseq_plugin.load(zoo.path("postnorm"), zoo.data, max_len_b=8, cpu=True)


def test_results_are_the_json_outputs_lines(model, jobs):
    inputs = [
        "w1 w2",
        {"text": "w3", "constraints": ["w9"], "page": 7},
        "",
        {"text": "w1", "id": "a"},
    ]
    lines = [json.dumps({"text": each} if isinstance(each, str) else each) for each in inputs]
    options = {"nbest": 3, "beam": 8, "token_scores": True}
    expected = jobs.records(lines, name="in.jsonl", **options)
    results = model.generate(inputs, **options)
    for given, result, record in zip(inputs, results, expected, strict=True):
        assert result.to_dict() == {k: v for k, v in record.items() if k != "text" or given != v}
    best = results[1]
    assert (best.translation, best.score) == (expected[1]["translation"], expected[1]["score"])
    assert [each.tokens for each in best.nbest] == [each["tokens"] for each in expected[1]["nbest"]]
    assert (results[3].id, results[2].score) == ("a", None)
    assert model.generate(inputs[:1])[0].nbest is None  # one call's options do not stay


def test_a_translation_scores_as_it_did_in_the_search(zoo, model):
    found = model.generate(zoo.lines["xx"][:4])
    scored = model.score(zoo.lines["xx"][:4], [each.translation for each in found])
    assert [each.score for each in scored] == pytest.approx([e.score for e in found], abs=1e-4)


def test_a_list_of_paths_is_an_ensemble(zoo, jobs):
    paths = [Path(zoo.path(name)) for name in ("postnorm", "lstm")]
    model = fairseq_plugin.load(paths, zoo.data, max_len_b=8, cpu=True)
    assert model.translate(zoo.lines["xx"]) == jobs.translate(zoo.lines["xx"], "postnorm:lstm")


def test_mistakes_are_named(model):
    for call, cause in [
        (lambda: model.generate("w1"), "takes a list of strings or dicts, not one string"),
        (lambda: model.generate([{"source": "w1"}]), "sentence 0 is a dict"),
        (lambda: model.generate(["w1"], beams=2), "beams is not an option"),
        (lambda: model.generate(["w1"], beam=0), "--beam must be greater than 0"),
        (lambda: model.generate(["w1"], batch_size=0), "must be greater than 0"),
        (lambda: model.generate(["w1"], output_file="x"), "is for fairseq-generate"),
        (lambda: model.generate(["w1"], lm_path="x"), r"is for load\(\)"),
        (lambda: model.score(["w1", "w2"], ["w1"]), "a list of 2 translation"),
        (lambda: model.transcribe("a.wav"), "needs a speech model"),
    ]:
        with pytest.raises(UsageError, match=cause):
            call()


def test_load_prints_nothing_and_a_registered_processor_is_public(zoo):
    program = f"""if True:
        import fairseq_plugin, torch

        @fairseq_plugin.register_logits_processor("only_w3")
        def build(request):
            bonus = 99 * torch.eye(24)[request.task.target_dictionary.index("w3")]
            return lambda tokens, lengths, log_probs: log_probs + bonus

        model = fairseq_plugin.load({zoo.path("postnorm")!r}, {str(zoo.data)!r}, cpu=True)
        print(model.translate(["w1"], logits_processors="only_w3", max_len_b=2))
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("['w3 w3']\n", "")


def test_the_manuals_web_service(zoo, model, monkeypatch):
    (code,) = re.findall(
        r"```python\n(import json\nfrom concurrent.*?)```", (DOCS / "api.md").read_text(), re.S
    )
    monkeypatch.setattr(fairseq_plugin, "load", lambda *_, **__: model)
    names = {"__name__": "service"}
    exec(code, names)
    with names["Server"](("127.0.0.1", 0), names["Handler"]) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def post(body):
            try:
                reply = direct.open(f"http://127.0.0.1:{server.server_port}", body)
            except urllib.error.HTTPError as error:
                reply = error
            with reply:
                return reply.status, json.load(reply)

        bodies = [json.dumps({"text": line}).encode() for line in zoo.lines["xx"]]
        try:
            with ThreadPoolExecutor(8) as pool:
                (status, refusal), *replies = pool.map(post, [b"{", *bodies])
            names["SECONDS"] = 0
            slow = {"text": "w1", "avoid": ["</s>"], "max_output_length": 900}
            assert post(json.dumps(slow).encode())[0] == 504
        finally:
            server.shutdown()
    assert (status, list(refusal)) == (400, ["error"])
    assert [each["translation"] for _, each in replies] == model.translate(zoo.lines["xx"])


def test_an_option_with_no_effect_on_the_call_is_named(model, caplog):
    model.translate(["w1"], beam_threshold=3, token_scores=True, shortlist_topk=5, lenpen=2)
    model.score(["w1"], ["w2"], beam=2)
    assert sorted(line for line in caplog.messages if "no effect" in line) == [
        "--beam-threshold: no effect in a beam search",
        "--beam: no effect with --score-reference",
        "--shortlist-topk: no effect without --shortlist",
        "--token-scores: no effect in translate(): call generate()",
    ]


def test_every_option_says_where_it_applies():
    for name, field in GenerationOptions.__dataclass_fields__.items():
        assert name == "_name" or ("scope" in field.metadata) != (name in FAIRSEQ_SCOPES), name


def test_a_convolutional_model_takes_each_calls_beam(zoo):
    lines = zoo.lines["xx"][:4]

    def load(**options):
        return fairseq_plugin.load(zoo.path("fconv"), zoo.data, max_len_b=8, cpu=True, **options)

    model = load()
    for beam in (2, 1, 5):
        assert model.generate(lines, beam=beam) == load(beam=beam).generate(lines)


def test_true_and_false_switch_an_option_on_and_off(zoo):
    model = fairseq_plugin.load(zoo.path("postnorm"), zoo.data, max_len_b=4, split_sentences=True)
    assert "\n" in model.translate(["w1\nw2"])[0]
    assert "\n" not in model.translate(["w1\nw2"], split_sentences=False)[0]
