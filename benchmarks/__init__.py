"""The demo, the benchmark and the agreement check. All of them drive fairseq's real commands."""

from pathlib import Path

BUILD = Path(__file__).resolve().parent.parent / "build"
