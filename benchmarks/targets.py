"""The rows of the table of targets: what each decodes, and what it should reach."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Result = dict[str, Any]  # a row as it is saved: each system's figures are under its name

NAMES = {"stock": "stock", "ctranslate2": "CTranslate2"}
WHOLE_SUBSET = 10**9


class Target(NamedTuple):
    text: str
    figure: Callable[[Result], float]
    low: float = -float("inf")
    high: float = float("inf")
    form: str = "{:.2f}x"
    rival: str | None = None  # the system that `low` is a multiple of

    def of(self, result: Result) -> float | None:
        """None if a run that it needs is missing."""
        try:
            return self.figure(result)
        except (KeyError, TypeError):
            return None

    def is_met(self, figure: float) -> bool:
        return self.low <= figure <= self.high


def faster(times: float, rival: str) -> Target:
    def ratio(result: Result) -> float:
        return result[rival]["decoding_seconds"] / result["plugin"]["decoding_seconds"]

    return Target(f"{times:g}x {NAMES[rival]}", ratio, low=times, rival=rival)


def memory_of_stock(result: Result, weights: int = 0) -> float:
    ours, stock = (result[system]["peak_rss_bytes"] - weights for system in ("plugin", "stock"))
    return ours / stock


STOCK_TEXT = Target("stock's text", lambda r: r["plugin"]["same_text"], low=1, form="{:.1%}")
BLEU_KEPT = Target(
    "BLEU within 0.3 of fp32",
    lambda r: r["plugin"]["bleu"] - r["baseline"]["bleu"],
    low=-0.3,
    high=0.3,
    form="{:+.2f}",
)
HALF_THE_MEMORY = Target(
    "half its memory beyond the weights", lambda r: memory_of_stock(r, r["weight_bytes"]), high=0.5
)
LITTLE_OVERHEAD = Target(
    "the command within 20% of decoding",
    lambda r: r["plugin"]["command_seconds"] / r["plugin"]["decoding_seconds"] - 1,
    high=0.2,
    form="{:+.0%}",
)
TWICE_ONE_MODEL = Target(
    "at most 2x one model's time",
    lambda r: r["plugin"]["decoding_seconds"] / r["baseline"]["decoding_seconds"],
    high=2,
)


@dataclass(frozen=True)
class Row:
    title: str
    targets: list[Target]
    batch_size: int = 32
    sentences: int = 128
    model: str = "base"  # small, base, big or bart
    stored_in_fp16: bool = False
    int8: bool = False
    members: int = 1
    on_gpu: bool = False  # and then in fp16
    subset: str = "test"
    systems: tuple[str, ...] = ("stock", "plugin", "ctranslate2")
    search: dict[str, Any] = field(default_factory=dict)  # in place of the benchmark's defaults

    @property
    def has_floor(self) -> bool:
        """A replay on a GPU would time the launches, and not the products."""
        return "stock" in self.systems and not self.on_gpu


def _on_gpu(batch_size: int, sentences: int, times_stock: float) -> Row:
    title = f"GPU, big, fp16, `long`, batch {batch_size}"
    targets = [faster(times_stock, "stock"), faster(1.5, "ctranslate2")]
    return Row(title, targets, batch_size, sentences, "big", on_gpu=True, subset="long")


ROWS = {
    "fp32-1": Row("base, fp32, batch 1", [faster(1, "ctranslate2"), STOCK_TEXT], 1, 32),
    "fp32-32": Row("base, fp32, batch 32", [faster(1.2, "ctranslate2"), STOCK_TEXT]),
    "fp16-1": Row(
        "base, stored in fp16, batch 1",
        [faster(1.4, "ctranslate2"), STOCK_TEXT],
        batch_size=1,
        sentences=32,
        stored_in_fp16=True,
    ),
    "int8-1": Row("base, int8, batch 1", [faster(1.1, "ctranslate2")], 1, 32, int8=True),
    "int8-32": Row("base, int8, batch 32", [faster(1.2, "ctranslate2")], int8=True),
    # A sample's BLEU moves by more than the target allows.
    "int8-bleu": Row(
        "base, int8, the whole subset",
        [BLEU_KEPT],
        sentences=WHOLE_SUBSET,
        int8=True,
        systems=("plugin", "baseline"),
    ),
    "command": Row(
        "base, fp32, all of `long`",
        [LITTLE_OVERHEAD],
        sentences=WHOLE_SUBSET,
        subset="long",
        systems=("plugin",),
    ),
    "small-32": Row(
        "`prenorm.pt`, batch 32",
        [faster(1.1, "ctranslate2")],
        sentences=WHOLE_SUBSET,
        model="small",
    ),
    "bart": Row(
        "BART-large-cnn, batch 4",
        [faster(2.5, "stock"), HALF_THE_MEMORY, STOCK_TEXT],
        batch_size=4,
        sentences=4,
        model="bart",
        systems=("stock", "plugin"),
        search={"beam": 4, "lenpen": 2.0, "max_len_b": 140, "post_process": "none"},
    ),
    "gpu-1": _on_gpu(1, 128, 15),
    "gpu-32": _on_gpu(32, 3000, 10),
    "gpu-128": _on_gpu(128, 3000, 6),
    "gpu-ensemble": Row(
        "GPU, three big models, batch 32",
        [TWICE_ONE_MODEL],
        sentences=3000,
        model="big",
        members=3,
        on_gpu=True,
        subset="long",
        systems=("plugin", "baseline"),
    ),
}
