"""How an option is declared, and what it is called on the command line."""

from dataclasses import field
from typing import Any


def option(default: Any, text: str) -> Any:
    return field(default=default, metadata={"help": text})


def choice(text: str, *choices: str) -> Any:
    # Checked in `check`, where the hub's arguments pass too, and argparse's usage page does not.
    text = f"{text}: {', '.join(choices)} (default: {choices[0]})"
    return field(default=choices[0], metadata={"help": text, "choices": choices})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
