"""The `fairseq-plugin` command."""

import argparse
import sys
from importlib.util import find_spec
from pathlib import Path


def user_dir() -> Path:
    """The installed user-dir, or the checkout's if the package only lies on the path."""
    data = find_spec("fairseq_plugin_data")
    if data is None or not data.submodule_search_locations:
        return Path(__file__).resolve().parents[1] / "user_dir"
    return Path(next(iter(data.submodule_search_locations))) / "fairseq_plugin_user_dir"


def _print_user_dir() -> None:
    print(user_dir())


def _run_doctor() -> None:
    from fairseq_plugin import doctor  # `user-dir` runs inside other commands and must stay instant

    sys.exit(0 if doctor.examine(user_dir()) else 1)


def main() -> None:
    parser = argparse.ArgumentParser(prog="fairseq-plugin")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, run, summary in [
        ("user-dir", _print_user_dir, "print the folder to pass to --user-dir"),
        ("doctor", _run_doctor, "print versions, the device, the repairs and what is wrong"),
    ]:
        commands.add_parser(name, help=summary, description=summary).set_defaults(run=run)
    parser.parse_args().run()
