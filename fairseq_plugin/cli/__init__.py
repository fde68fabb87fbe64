"""The `fairseq-plugin` command."""

import argparse
import importlib
import sys
from importlib.util import find_spec
from pathlib import Path

from fairseq_plugin import __version__
from fairseq_plugin.errors import UsageError, error_line

# Each module has `add_arguments(parser)` and `run(arguments)`. Only the chosen one is imported,
# since `user-dir` runs inside other commands and must stay instant.
TOOLS = {
    "merge": ("merge", "join the outputs of shards, in the order of the input"),
    "lexicon": ("lexicon", "build a lexicon for --shortlist from a parallel corpus"),
    "lattice": ("lattice", "draw one sentence's beam from a --lattice-file"),
    "export": ("export", "write an ensemble's encoder and step, to run with torch alone"),
}


def user_dir() -> Path:
    """Return the installed user-dir, or the checkout's if the package only lies on the path."""
    data = find_spec("fairseq_plugin_data")
    if data is None or not data.submodule_search_locations:
        return Path(__file__).resolve().parents[2] / "user_dir"
    return Path(next(iter(data.submodule_search_locations))) / "fairseq_plugin_user_dir"


def _print_user_dir(_: argparse.Namespace) -> None:
    print(user_dir())


def _run_doctor(_: argparse.Namespace) -> None:
    from fairseq_plugin.cli import doctor

    sys.exit(0 if doctor.examine(user_dir()) else 1)


def main() -> None:
    parser = argparse.ArgumentParser(prog="fairseq-plugin")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, run, summary in [
        ("user-dir", _print_user_dir, "print the folder to pass to --user-dir"),
        ("doctor", _run_doctor, "print versions, the device, the repairs and what is wrong"),
    ]:
        commands.add_parser(name, help=summary, description=summary).set_defaults(run=run)
    for name, (module, summary) in TOOLS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if sys.argv[1:2] == [name]:
            tool = importlib.import_module(f"{__name__}.{module}")
            tool.add_arguments(command)
            command.set_defaults(run=tool.run)
    arguments = parser.parse_args()
    try:
        arguments.run(arguments)
    except UsageError as error:
        sys.exit(error_line(error))
