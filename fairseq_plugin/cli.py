"""The `fairseq-plugin` command."""

import argparse
from importlib.util import find_spec
from pathlib import Path


def user_dir() -> Path:
    spec = find_spec("fairseq_plugin_data.fairseq_plugin_user_dir")
    assert spec is not None
    assert spec.origin is not None
    return Path(spec.origin).parent


def main() -> None:
    parser = argparse.ArgumentParser(prog="fairseq-plugin")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("user-dir", help="print the folder to pass to --user-dir").set_defaults(
        run=lambda: print(user_dir())
    )
    parser.parse_args().run()
