"""`fairseq-plugin merge`: the outputs of shards, back in the order of the input."""

import argparse
import itertools
from collections.abc import Iterator

from fairseq_plugin.errors import UsageError
from fairseq_plugin.formats import journal, shards
from fairseq_plugin.formats.atomic import open_output, refuse_to_overwrite
from fairseq_plugin.formats.lines import open_input
from fairseq_plugin.formats.settings import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shards", nargs="+", metavar="SHARD", help="each shard's --output-file")
    parser.add_argument("-o", "--output-file", default="-", help="default: standard output")


def run(arguments: argparse.Namespace) -> None:
    # A pattern such as out.* also matches what lies beside each shard.
    beside = [path + end for path in arguments.shards for end in (shards.SUFFIX, journal.SUFFIX)]
    paths = _in_order([path for path in arguments.shards if path not in beside])
    read = [("the shard", path) for path in paths + beside]
    refuse_to_overwrite([("--output-file", arguments.output_file)], read)
    files = list(map(_lines, paths))
    is_strided = shards.read_label(paths[0]).layout == "strided"
    rounds = itertools.zip_longest(*files, fillvalue=b"") if is_strided else files
    with open_output(arguments.output_file) as output:
        output.writelines(itertools.chain.from_iterable(rounds))


def _in_order(paths: list[str]) -> list[str]:
    labels = [shards.read_label(path) for path in paths]
    first, found = labels[0], dict[int, str]()
    for path, label in zip(paths, labels, strict=True):
        number = label.shard.number
        if "--wspecifier" in label.settings.values:
            raise UsageError(f"{path} is a Kaldi table: join those with cat, in the shards' order")
        if changed := _job(label).differences(_job(first)):
            raise UsageError(f"{paths[0]} and {path} are of different jobs: see {changed}")
        if number in found:
            raise UsageError(f"shard {number} is repeated: {found[number]} and {path}")
        found[number] = path
    if len(found) < first.shard.of:
        missing = next(number for number in itertools.count() if number not in found)
        raise UsageError(f"shard {missing} is missing: {len(found)} of {first.shard.of} were given")
    for path, label in zip(paths, labels, strict=True):
        if (lines := sum(1 for _ in _lines(path))) != label.output_lines:
            wrote = f"shard {label.shard.number} wrote {label.output_lines:,}"
            raise UsageError(f"{path} has {lines:,} lines, and {wrote}")
    return [found[number] for number in sorted(found)]


def _job(label: shards.Label) -> Settings:
    sizes = {"--num-shards": label.shard.of, "the input's length": label.input_lines}
    return label.settings.with_values(sizes)


def _lines(path: str) -> Iterator[bytes]:
    """Yield a shard's lines, with no limit on their length, since n-best lists are long."""
    with open_input(path) as file:
        for line in file:
            yield line.removeprefix(b"\xef\xbb\xbf").rstrip(b"\r\n") + b"\n"
