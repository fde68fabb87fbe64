"""Prints docs/flags.md from the options themselves: `python scripts/flag_reference.py`."""

import dataclasses
import inspect
import re
from collections.abc import Iterator

import fairseq_plugin

INTRODUCTION = """\
# Flags

Every flag that the plugin adds to fairseq's, with its [Hydra](hydra.md) key. These are the same:

```sh
FAIRSEQ_PLUGIN=1 fairseq-generate DATA --path model.pt --generator greedy
fairseq-hydra-generate task.data=DATA common_eval.path=model.pt generation.generator=greedy
```

In [Python](api.md), the last part of the key is a keyword, as in `generator="greedy"`. The flags
for training are in [The extended transformer](extended.md), and those that NLLB needs in
[Published models](models.md). `scripts/flag_reference.py` writes this page."""
TITLES = {
    "GenerationOptions": "generators and engines",
    "GuidedOptions": "guided search",
    "JobOptions": "files and long jobs",
    "SpeechOptions": "speech",
}


def page() -> str:
    fairseq_plugin.enable()
    from fairseq.dataclass.configs import GenerationConfig

    from fairseq_plugin.options import GenerationOptions
    from fairseq_plugin.speech.task import KaldiSpeechConfig

    kinds = {kind.__name__: kind for kind in GenerationOptions.__mro__}
    stock = {*GenerationConfig.__dataclass_fields__}
    sections = [
        "\n".join(_section(title.capitalize(), kinds[name], "generation", stock))
        for name, title in TITLES.items()
    ]
    sections.append("\n".join(_section("The speech task", KaldiSpeechConfig, "task", {"data"})))
    return "\n\n".join([INTRODUCTION, *sections])


def _section(title: str, kind: type, group: str, left_out: set[str]) -> Iterator[str]:
    yield f"## {title}\n\n| flag | Hydra key | default | meaning |\n| --- | --- | --- | --- |"
    for field in dataclasses.fields(kind):
        if field.name in inspect.get_annotations(kind).keys() - left_out:
            flag, key = "--" + field.name.replace("_", "-"), f"{group}.{field.name}"
            default = "" if field.default is None or field.default is False else field.default
            meaning = field.metadata["help"].removesuffix(f" (default: {default})")
            yield f"| `{flag}` | `{key}` | {default} | {_as_markdown(meaning)} |"


def _as_markdown(text: str) -> str:
    """Keep the characters that mean something in a table as plain text."""
    return re.sub(r"([|<*])", r"\\\1", text)


if __name__ == "__main__":
    print(page())
