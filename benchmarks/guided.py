"""Required and avoided phrases, shortlists and greedy search: what they do, and what they cost."""

import argparse
import itertools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks import BUILD, phrases
from benchmarks.command import BenchmarkError, run, script
from benchmarks.machine import versions
from benchmarks.measuring import describe_runs, settle_hardware
from benchmarks.models import DEFAULT_SHARED, shared_file
from benchmarks.options import positive
from benchmarks.trial import BATCH_SIZE, Output, Trial

LEXICON = BUILD / "models" / "lexicon.en-de"
AVOID_LIST_SIZE = 100_000

Line = tuple[str, str, str, bool | None]  # what, the target, the figure, and whether it is met


def constraints(trial: Trial) -> Iterator[Line]:
    pairs = zip(trial.sources, trial.required, strict=True)
    lines = ["\t".join([source, *own]) for source, own in pairs]
    stock = trial.decode("stock-constraints", "--constraints", "ordered", lines=lines)
    ours = trial.decode("constraints", "--constraints", "ordered", lines=lines)
    yield _speed_up("`--constraints` against stock's", stock, ours, 3)
    cost = ours.seconds / (plain := trial.decode("plain")).seconds
    yield "its time against unconstrained", "at most 1.3x", f"{cost:.2f}x", cost <= 1.3
    yield _present(ours, trial.required, required=True)
    yield _rise(trial, plain, ours, f" (stock's {trial.bleu(stock):.2f})")


def records(trial: Trial) -> Iterator[Line]:
    plain = trial.decode("plain")
    pairs = zip(plain.texts, trial.references, strict=True)
    avoided = [phrases.avoided_phrases(*pair, trial.known, trial.draw) for pair in pairs]
    ours = trial.decode_records("records", constraints=trial.required, avoid=avoided)
    yield _present(ours, trial.required, required=True, how=" from JSON")
    yield _present(ours, avoided, required=False, how=" from JSON")
    yield _rise(trial, plain, ours)


def avoid_list(trial: Trial) -> Iterator[Line]:
    plain = trial.decode("plain")
    listed = phrases.avoid_list(plain.texts, trial.known, AVOID_LIST_SIZE, trial.draw)
    ours = trial.decode("avoid-list", "--avoid-list", trial.write("phrases.txt", listed))
    before, after = (phrases.count_listed(each.texts, listed) for each in (plain, ours))
    what, met = f"phrases present of an `--avoid-list` of {len(listed):,}", all(ours.texts)
    yield what, "none", f"{after}, from {before}", met and after == 0 < before
    extra = ours.command_seconds - plain.command_seconds
    yield (
        "its cost",
        "",
        f"{ours.seconds / plain.seconds:.2f}x decoding, {extra:+.1f} s in all",
        None,
    )


def shortlist_speed(trial: Trial) -> Iterator[Line]:
    yield _speed_up("`--shortlist` against none", trial.decode("plain"), _shortlisted(trial), 1.3)


def shortlist_bleu(trial: Trial) -> Iterator[Line]:
    before, after = trial.bleu(trial.decode("plain")), trial.bleu(_shortlisted(trial))
    figure = f"{before:.2f} to {after:.2f}"
    yield "BLEU with `--shortlist`", "loses at most 0.2", figure, after >= before - 0.2


def greedy(trial: Trial) -> Iterator[Line]:
    stock = trial.decode("stock-beam-1", "--beam", 1)
    ours = trial.decode("greedy", "--generator", "greedy", "--beam", 1)
    yield _speed_up("`--generator greedy` against stock's `--beam 1`", stock, ours, 3)
    same = sum(a == b for a, b in zip(stock.texts, ours.texts, strict=True)) / len(ours.texts)
    yield "same text", "", f"{same:.1%}", None


def _shortlisted(trial: Trial) -> Output:
    if not LEXICON.exists():
        corpus = [shared_file(trial.args.shared, f"multi30k/train.{x}.gz") for x in ["en", "de"]]
        run([script("fairseq-plugin"), "lexicon", *corpus, "--output", LEXICON])
    top_k = ["--shortlist-topk", trial.args.shortlist_topk] if trial.args.shortlist_topk else []
    return trial.decode("shortlist", "--shortlist", LEXICON, *top_k)


def _speed_up(what: str, slow: Output, fast: Output, target: float | None) -> Line:
    ratio = slow.seconds / fast.seconds
    figure = f"{ratio:.2f}x ({slow.seconds:.2f} s to {fast.seconds:.2f} s)"
    return (what, f"{target:g}x", figure, ratio >= target) if target else (what, "", figure, None)


def _present(output: Output, lists: list[list[str]], required: bool, how: str = "") -> Line:
    found, total = phrases.count_present(output.texts, lists), sum(map(len, lists))
    what = f"{'required' if required else 'avoided'} phrases{how} present"
    figure = f"{found} of {total}"
    met = total > 0 and all(output.texts) and found == total * required
    return what, "all" if required else "none", figure, met


def _rise(trial: Trial, plain: Output, guided: Output, note: str = "") -> Line:
    before, after = trial.bleu(plain), trial.bleu(guided)
    return "BLEU with them", "rises", f"{before:.2f} to {after:.2f}{note}", after > before


ROWS: dict[str, tuple[Callable[[Trial], Iterator[Line]], str, bool]] = {
    "constraints": (constraints, "transformer.pt", False),
    "records": (records, "transformer.pt", False),
    "avoid-list": (avoid_list, "transformer.pt", False),
    "constraints-base": (constraints, "base", False),
    "shortlist": (shortlist_speed, "base", False),
    # The base shape is this model widened, and translates nearly as it does, in far more time.
    "shortlist-bleu": (shortlist_bleu, "prenorm.pt", True),
    "greedy": (greedy, "transformer.pt", True),
    "shortlist-bleu-base": (shortlist_bleu, "base", True),
}
DEFAULT_ROWS = list(ROWS)[:-1]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.guided", description=__doc__)
    add = parser.add_argument
    add("--shared", type=Path, default=DEFAULT_SHARED, help="the folder of the corpus and models")
    add("--rows", nargs="+", choices=ROWS, default=DEFAULT_ROWS, help="all but the last if unset")
    add("--sentences", type=positive, help="in every row")
    add("--repeats", type=positive, default=1, help="the commands take turns; times are medians")
    add("--beam", type=positive, default=5, help="for every run but the greedy row's")
    add("--shortlist-topk", type=positive, help="the plugin's default if unset")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto", help="auto prefers a GPU")
    add("--threads", type=positive, help="for every run; torch's default if unset")
    args = parser.parse_args()
    try:
        machine = settle_hardware(args)
        print(f"- Hardware: {machine.description}\n- Versions: {versions()}")
        runs = describe_runs(args.repeats)
        print(f"- Settings: {args.threads} threads, batch {BATCH_SIZE}, beam {args.beam}, {runs}\n")
        print("| model | what | target | measured | met |\n| --- | --- | --- | --- | --- |")
        # Rows share commands, so a turn covers all the rows. The last one has the medians.
        for turn, name in itertools.product(range(args.repeats), args.rows):
            measure, model, whole = ROWS[name]
            trial = Trial(args, model, whole, turn)
            for index, (*cells, met) in enumerate(measure(trial)):
                verdict = "" if met is None else "yes" if met else "no"
                if turn == args.repeats - 1:
                    line = " | ".join(["" if index else trial.name, *cells, verdict])
                    print("|", line, "|", flush=True)
    except BenchmarkError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
