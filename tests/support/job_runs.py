"""Runs fairseq-generate's driver for the tests of jobs."""

import copy
import functools
import gc
import json

from fairseq import options

from fairseq_plugin.cli import generate
from fairseq_plugin.hooks.config import config_of
from fairseq_plugin.options.fields import flag
from fairseq_plugin.pipeline.inference import Inference

TAGGED = "--task translation_multi_simple_epoch --lang-pairs xx-yy --langs xx,yy"
TASKS = {
    "mbart": "--task translation_from_pretrained_bart --langs xx,yy",
    "multilingual": f"{TAGGED} --decoder-langtok --encoder-langtok src",
    "pairs": "--task multilingual_translation --lang-pairs xx-yy",
}


@functools.cache
def _parsed(*words):
    arguments = options.parse_args_and_arch(options.get_generation_parser(), list(words))
    return config_of(arguments)


class Jobs:
    """Parsing flags takes longer than these jobs do, so keywords are set in a parsed config."""

    def __init__(self, zoo, folder, capsys):
        self.zoo, self.folder, self.capsys = zoo, folder, capsys
        self.input, self.output = folder / "in.txt", folder / "out.txt"

    def words(self, model="postnorm", flags=""):
        words = [self.zoo.data, "--path", self.zoo.path(model), "-s", "xx", "-t", "yy", "--cpu"]
        words += ["--max-len-b", 8, "--num-workers", 0, *TASKS.get(model, "").split()]
        return [*map(str, words), *flags.split()]

    def run(self, model="postnorm", flags="", **keys):
        """The lines of standard output."""
        cfg = copy.deepcopy(_parsed(*self.words(model, flags)))
        for key, value in keys.items():
            groups = ("generation", "dataset", "common_eval", "common", "task")
            group = next((name for name in groups if key in cfg[name]), None)
            assert group, flag(key)
            cfg[group][key] = str(value) if hasattr(value, "parent") else value
        self.capsys.readouterr()
        gc.freeze()  # or the collection after each checkpoint is most of a job's time
        try:
            generate.main(cfg)
        finally:
            gc.unfreeze()
        return self.capsys.readouterr().out.split("\n")[:-1]

    def file(self, name, content):
        if isinstance(content, list):
            content = "".join(f"{line}\n" for line in content)
        (self.folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return self.folder / name

    def translate(self, content, *how, name="in.txt", **keys):
        return self.run(*how, input_file=self.file(name, content), **keys)

    def records(self, content, *how, **keys):
        lines = self.translate(content, *how, output_format="jsonl", **keys)
        return list(map(json.loads, lines))


def intercept(monkeypatch, decode):
    """Has `decode(submission, usual)` answer each submission, one at a time."""
    real = Inference.submit

    def one_by_one(inference, submission):
        decode(submission, lambda: (real(inference, submission), submission.wait()))
        submission.finish()

    monkeypatch.setattr(Inference, "submit", one_by_one)


def in_order(lines, letter, index=-1):
    """A field of fairseq's lines, of each sentence's first."""
    fields = [line.split("\t") for line in lines if line.startswith(f"{letter}-")]
    found = {int(each[0][2:]): each[index] for each in reversed(fields)}
    return [found[number] for number in sorted(found)]


def lines_of(path):
    return path.read_bytes().decode().split("\n")[:-1]
