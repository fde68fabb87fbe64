"""Measures what surrounds the model: reading, batching and writing, and their memory.

Every system runs `fairseq-generate` with a generator that costs nothing, on the same lines. A rate
is of the whole loop: from the generator's construction to the end of the command's `main`.
"""

import argparse
import itertools
import re
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.child import call_in_child
from benchmarks.command import BenchmarkError, Command, run, script
from benchmarks.machine import probe, versions
from benchmarks.models import DEFAULT_SHARED, shared_file
from benchmarks.options import positive

LOOP_LINE = re.compile(r"^loop: ([\d.]+) s, (\d+) sentences$", re.MULTILINE)
OUTPUT_TOKENS = 14  # about the mean of the reference model's translations


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pipeline", description=__doc__)
    add = parser.add_argument
    add("--shared", type=Path, default=DEFAULT_SHARED, help="the reference model's folder")
    add("--lines", type=positive, nargs="+", default=[10_000, 100_000], help="stock gets the first")
    args = parser.parse_args()
    data = shared_file(args.shared, "multi30k/bin")
    text = shared_file(args.shared, "multi30k/test.en").read_text(encoding="utf-8")
    model = shared_file(args.shared, "models/transformer.pt")
    print(f"{call_in_child(probe, 'cpu').description}\n{versions()}\n")
    print("| system | lines | loop s | lines/s | of stock | RSS MiB | of first |")
    print("| --- | ---: | ---: | ---: | ---: | ---: | ---: |")

    with TemporaryDirectory() as name:
        folder = Path(name)
        for size in args.lines:
            with open(folder / f"{size}.en", "w", encoding="utf-8") as file:
                file.writelines(itertools.islice(itertools.cycle(text.splitlines(True)), size))
        preprocess: Command = [script("fairseq-preprocess"), "-s", "en", "-t", "de"]
        preprocess += ["--only-source", "--srcdict", data / "dict.en.txt", "--destdir", folder]
        run([*preprocess, "--testpref", folder / str(args.lines[0])])
        (folder / "dict.de.txt").write_bytes((data / "dict.de.txt").read_bytes())

        common: Command = [folder, "-s", "en", "-t", "de", "--path", model, "--remove-bpe", "--cpu"]
        stock_rate, _ = measure("stock", args.lines[0], ["stock", *common], None, None)
        for kind in ("text", "jsonl"):
            first_rss = None
            for size in args.lines:
                files: Command = ["--input-file", folder / f"{size}.en", "--output-format", kind]
                words = ["plugin", *common, *files, "--output-file", folder / "output"]
                _, rss = measure(f"plugin, to {kind}", size, words, stock_rate, first_rss)
                first_rss = first_rss or rss


def measure(
    system: str, size: int, words: Command, stock_rate: float | None, first_rss: int | None
) -> tuple[float, int]:
    start = "from benchmarks.pipeline import generate_for_free; generate_for_free()"
    finished = run([sys.executable, "-c", start, *words])
    loop = LOOP_LINE.search(finished.stderr)
    if loop is None or int(loop[2]) != size:
        raise BenchmarkError(f"{system} did not decode all {size:,} lines")
    seconds, rss = float(loop[1]), finished.peak_rss_bytes
    rate = size / seconds
    print(
        f"| {system} | {size:,} | {seconds:.2f} | {rate:,.0f} | {rate / (stock_rate or rate):.1f}x "
        f"| {rss / 2**20:,.0f} | {rss / (first_rss or rss):.2f}x |",
        flush=True,
    )
    return rate, rss


def generate_for_free() -> None:
    """The measured process. Its arguments are `stock` or `plugin`, and then fairseq's."""
    import torch
    from fairseq.tasks.translation import TranslationTask
    from fairseq_cli import generate

    class FreeGenerator:
        eos = 2

        def __init__(self) -> None:
            self.started, self.sentences = time.perf_counter(), 0
            self.hypothesis = {
                "tokens": torch.tensor([*range(100, 100 + OUTPUT_TOKENS), self.eos]),
                "score": torch.tensor(-0.5),
                "positional_scores": torch.zeros(OUTPUT_TOKENS + 1),
                "alignment": None,
            }

        def generate(self, models: Any, sample: Any, **unused: Any) -> list[list[Any]]:
            self.sentences += len(sample["id"])
            return [[self.hypothesis]] * len(sample["id"])

    built = []

    def build_generator(*unused: Any, **also_unused: Any) -> FreeGenerator:
        built.append(FreeGenerator())
        return built[0]

    TranslationTask.build_generator = build_generator
    if sys.argv.pop(1) == "plugin":
        import fairseq_plugin

        fairseq_plugin.enable()
        sys.argv += ["--generator", "stock"]
    generate.cli_main()
    seconds = time.perf_counter() - built[0].started
    print(f"loop: {seconds:.4f} s, {built[0].sentences} sentences", file=sys.stderr)


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        sys.exit(f"error: {error}")
