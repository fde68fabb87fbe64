"""Writes `--lattice-file`."""

import gzip
import re
from typing import Any

from fairseq_plugin.errors import UsageError
from fairseq_plugin.options import GenerationOptions


class LatticeFile:
    """Each shard has its own."""

    def __init__(self, cfg: Any, options: GenerationOptions):
        self.path = str(options.lattice_file)
        self.open: Any = gzip.open if self.path.endswith(".gz") else open
        if cfg.dataset.num_shards > 1:
            shard = f".shard{cfg.dataset.shard_id}"
            self.path = re.sub(r"(\.gz)?$", rf"{shard}\1", self.path, count=1)
        self._write("w", "")

    def add(self, results: list[list[Any]]) -> None:
        lines = (f"{best['lattice']}\n" for best, *_ in results if "lattice" in best)
        self._write("a", "".join(lines))

    def _write(self, mode: str, text: str) -> None:
        try:
            with self.open(self.path, f"{mode}t", encoding="utf-8") as file:
                file.write(text)
        except OSError as error:
            raise UsageError(f"cannot write {self.path}: {error.strerror}") from error
