"""How an option is declared, and what it is called on the command line."""

from dataclasses import field
from typing import Any

from fairseq_plugin.options.scopes import Scope, Where


def option(default: Any, text: str, *places: Where, **scope: Any) -> Any:
    """Declare an option. The arguments after its help are the fields of its `Scope`."""
    return field(default=default, metadata={"help": text, "scope": Scope(places, **scope)})


def choice(text: str, choices: str, *places: Where, **scope: Any) -> Any:
    """Declare an option with a few values, given with spaces between. The first is the default."""
    # Checked in `check`, where the hub's arguments pass too, and argparse's usage page does not.
    values = choices.split()
    text = f"{text}: {', '.join(values)} (default: {values[0]})"
    metadata = {"help": text, "choices": values, "scope": Scope(places, **scope)}
    return field(default=values[0], metadata=metadata)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
