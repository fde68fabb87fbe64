"""Reads the examples of a page, runs them, and compares what they print with what the page shows.

A `text` block right after an example is its standard output. In it, `...` stands for anything, and
a decimal number may be off by 0.002, since processors round differently. Padding is ignored.
"""

import re
import shlex
import subprocess
from itertools import zip_longest
from typing import NamedTuple

TOLERANCE = 0.002
_EXAMPLE = re.compile(
    r"^(?P<needs><!-- needs: [^\n]*-->\n+)?```(?P<language>sh|python)\n(?P<code>.*?)^```\n"
    r"(?:\n*```text\n(?P<shown>.*?)^```$)?",
    re.M | re.S,
)
_DECIMAL = r"-?\d+\.\d+"
_MARK = "@@@ example"


class Example(NamedTuple):
    language: str
    code: str
    shown: str | None
    place: tuple[int, int]  # of `shown` in the page


def examples(text):
    """Return the examples that need nothing but tests/docs/files."""
    found = (each for each in _EXAMPLE.finditer(text) if not each["needs"])
    return [Example(*each.group("language", "code", "shown"), each.span("shown")) for each in found]


def outputs(page, folder, environment):
    """Run a page's examples in one shell, and return what each printed.

    Those in Python share one process, which runs where the first of them stands.
    """
    shell, python = ["set -euo pipefail"], []
    for number, (language, code, *_) in enumerate(page):
        if language == "sh":
            shell += [f"echo {shlex.quote(f'{_MARK} {number}')}", code]
            continue
        if not python:
            shell.append("warm-python examples.py")
        if "serve_forever" in code:  # tests/test_api.py starts the web service.
            code = code.replace('__name__ == "__main__"', "False")
        python += [f"print('{_MARK} {number}', flush=True)", code]
    (folder / "examples.py").write_text("\n".join(python))
    done = subprocess.run(
        ["bash", "-c", "\n".join(shell)],
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    _, *parts = re.split(rf"{_MARK} (\d+)\n", done.stdout)
    printed = dict(zip(map(int, parts[::2]), parts[1::2], strict=True))
    last = page[[0, *printed][-1]].code
    assert done.returncode == 0, f"{last}\nexited with {done.returncode}:\n{done.stderr[-3000:]}"
    assert "left empty" not in done.stdout + done.stderr
    return [printed[number] for number in range(len(page))]


def matches(shown, printed):
    shown, printed = (re.sub(r" +$| +(?= )", "", x, flags=re.M).strip() for x in (shown, printed))
    literal = [re.escape(part) for part in re.split(_DECIMAL, shown)]
    pattern = f"({_DECIMAL})".join(literal).replace(re.escape("..."), ".*?")
    found = re.fullmatch(pattern, printed, re.S)
    return bool(found) and all(
        abs(float(ours) - float(theirs)) <= TOLERANCE
        for ours, theirs in zip(re.findall(_DECIMAL, shown), found.groups(), strict=True)
    )


def corrected(shown, printed):
    """Return what was printed, but keep each shown line that is still right, with its dots."""
    pairs = zip_longest(shown.splitlines(), printed.splitlines())
    lines = (old if old and matches(old, new) else new for old, new in pairs if new is not None)
    return "".join(f"{line}\n" for line in lines)
