"""Check that the plugin's whole n-best lists equal stock fairseq's, on real text in fp32.

Any other flag goes to every fairseq-generate, for example `--lenpen 0.6` or `--cpu`.
"""

import argparse
import sys
from pathlib import Path

from benchmarks import BUILD
from benchmarks.child import call_in_child
from benchmarks.command import (
    BenchmarkError,
    Command,
    Transcript,
    parse,
    run,
    script,
    user_dir_flags,
)
from benchmarks.models import DEFAULT_SHARED, shared_file
from benchmarks.options import positive
from benchmarks.quality import SCORE_TOLERANCE, nbest_agreement, nbest_differences
from benchmarks.sample import write_samples

WORK = BUILD / "agreement"
REQUIRED_AGREEMENT = 0.995
ENGINES_BY_MODEL = {
    "transformer": ["fast", "generic"],
    "prenorm": ["fast", "generic"],
    "transformer:prenorm": ["fast", "generic"],
    "lstm": ["generic"],
    "transformer:lstm": ["auto", "generic"],
}
ROW = "| {:<19} | {:<7} | {:>9} | {:>12} | {:>12} | {:<30} |"


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.agreement", description=__doc__, allow_abbrev=False
    )
    add = parser.add_argument
    add("--shared", type=Path, default=DEFAULT_SHARED, help="the folder of the corpus and models")
    add("--models", nargs="+", choices=ENGINES_BY_MODEL, help="only these models")
    add("--engines", nargs="+", choices=["auto", "fast", "generic"], help="only these engines")
    add("--subset", default="test", help="test (the default), valid or long")
    add("--sentences", type=positive, help="an evenly spread sample, not the whole subset")
    add("--skip-batch-1", action="store_true", help="leave out the slow runs at batch 1")
    return parser.parse_known_args()


def selected_cases(args: argparse.Namespace) -> dict[str, list[str]]:
    cases = {
        model: engines
        for model in args.models or ENGINES_BY_MODEL
        if (engines := [e for e in ENGINES_BY_MODEL[model] if e in (args.engines or [e])])
    }
    if not cases:
        raise BenchmarkError("none of these models is checked on these engines")
    return cases


def data_flags(args: argparse.Namespace) -> Command:
    data = shared_file(args.shared, "multi30k/bin")
    if args.sentences is None:
        return [data, "--gen-subset", args.subset, "--batch-size", 32]
    [sample] = call_in_child(write_samples, data, args.subset, {32: args.sentences}, WORK)
    return sample.fairseq_flags


def translate(command: Command, name: str) -> Transcript:
    return parse(run(command, WORK / f"{name.replace(':', '+')}.log").output)


def check(args: argparse.Namespace, fairseq_flags: list[str]) -> bool:
    cases = selected_cases(args)
    generate: Command = [script("fairseq-generate"), *data_flags(args), "--nbest", 5]
    print(f"Sentences with the same n-best list: equal text, scores within {SCORE_TOLERANCE}.")
    print(f"Batch 32 is compared with stock and with batch 1. The outputs are in {WORK}.\n")
    print(ROW.format("model", "engine", "sentences", "with stock", "with batch 1", "unlike stock"))
    print(ROW.format("---", "---", "---:", "---:", "---:", "---"), flush=True)
    passed = True
    for model, engines in cases.items():
        checkpoints = [shared_file(args.shared, f"models/{name}.pt") for name in model.split(":")]
        command = [*generate, "--path", ":".join(map(str, checkpoints)), *fairseq_flags]
        stock = translate(command, f"{model}-stock")
        for engine in engines:
            plugin = [*command, *user_dir_flags(), "--engine", engine]
            ours = translate(plugin, f"{model}-{engine}")
            with_stock = nbest_agreement(stock, ours)
            passed &= with_stock >= REQUIRED_AGREEMENT
            # Reported but not required: a model may itself leak padding.
            with_batch_1 = "-"
            if not args.skip_batch_1:
                alone = translate([*plugin, "--batch-size", 1], f"{model}-{engine}-batch-1")
                with_batch_1 = f"{nbest_agreement(ours, alone):.2%}"
            differing = nbest_differences(stock, ours)
            examples = " ".join(map(str, differing[:5])) + " ..." * (len(differing) > 5)
            cells = [len(stock.hypotheses), f"{with_stock:.2%}", with_batch_1, examples]
            print(ROW.format(model, engine, *cells), flush=True)
    return passed


def main() -> None:
    try:
        passed = check(*parse_arguments())
    except BenchmarkError as error:
        sys.exit(f"error: {error}")
    sys.exit(0 if passed else f"error: agreement with stock is under {REQUIRED_AGREEMENT:.1%}")


if __name__ == "__main__":
    main()
