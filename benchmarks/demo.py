"""Train a tiny model on a made-up corpus, then decode with and without the plugin."""

import argparse
import os
import shlex
import sys

from benchmarks import BUILD
from benchmarks.command import BenchmarkError, Run, Word, run, script, user_dir_flags
from benchmarks.inputs import toys
from benchmarks.quality import bleu, same_text


def print_examples(stock: Run, ours: Run) -> None:
    for number in range(3):
        print(f"\nsource     {dict(stock.lines('S'))[number]}")
        print(f"reference  {dict(stock.lines('T'))[number]}")
        print(f"stock      {stock.texts[number]}")
        print(f"plugin     {ours.texts[number]}")


def print_times(label: str, stock: float, ours: float) -> None:
    print(f"{label:<18}{stock:>8.2f} s{ours:>8.2f} s{stock / ours:>9.2f}x")


def demo() -> None:
    folder = BUILD / "demo"
    print("The text is in two made-up languages, so that nothing is downloaded.", flush=True)
    data, checkpoint = map(os.path.relpath, (toys.corpus() / "bin", toys.trained("transformer")))

    flags: list[Word] = [data, "--path", checkpoint, "--beam", 5, "--batch-size", 32]
    generate: list[Word] = [script("fairseq-generate"), *flags]
    shown = shlex.join(["fairseq-generate", *map(str, flags)])
    print(f"Translating {toys.SENTENCES['test']:,} sentences twice:\n\n  {shown}", flush=True)
    stock = run(generate, folder / "stock.log")
    print(f'  {shown} --user-dir "$(fairseq-plugin user-dir)"', flush=True)
    ours = run([*generate, *user_dir_flags()], folder / "plugin.log")

    print_examples(stock, ours)
    print(f"\n{'':<18}{'stock':>10}{'plugin':>10}{'speed-up':>10}")
    print(f"{'BLEU':<18}{bleu(stock):>10.2f}{bleu(ours):>10.2f}")
    print_times("decoding", stock.seconds, ours.seconds)
    print_times("whole command", stock.command_seconds, ours.command_seconds)
    print(f"{'same text as stock':<28}{same_text(stock, ours):>10.1%}")


def main() -> None:
    argparse.ArgumentParser(prog="python -m benchmarks.demo", description=__doc__).parse_args()
    try:
        demo()
    except BenchmarkError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
