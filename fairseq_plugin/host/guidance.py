"""What the commands do for a guided search: no line's guidance is lost, and lattices are saved."""

from typing import Any

from torch import distributed

from fairseq_plugin.errors import UsageError
from fairseq_plugin.generators import samples
from fairseq_plugin.options import GenerationOptions
from fairseq_plugin.options.guided import RECORD_KEYS


def refuse_guidance(sample: dict[str, Any]) -> None:
    """For a generator that would pass over it. fairseq's own reads packed constraints."""
    keys = [key for key in RECORD_KEYS if key != "constraints" or sample.get(key) is None]
    for row, record in enumerate(sample.get("records", ())):
        if given := [key for key in keys if record.get(key) not in (None, "", [])]:
            name = samples.names(sample)[row]
            raise UsageError(f'{name}: "{given[0]}" needs --generator beam or greedy')


class LatticeFile:
    """Each shard and each rank has its own."""

    def __init__(self, cfg: Any, options: GenerationOptions):
        if options.resume:
            raise UsageError("--resume cannot continue a --lattice-file")
        self.path = str(options.lattice_file)
        if cfg.dataset.num_shards > 1:
            self.path += f".shard{cfg.dataset.shard_id}"
        if distributed.is_available() and distributed.is_initialized():
            self.path += f".rank{distributed.get_rank()}"
        self._write("w", "")

    def add(self, results: list[list[Any]]) -> None:
        lines = (f"{best['lattice']}\n" for best, *_ in results if "lattice" in best)
        self._write("a", "".join(lines))

    def _write(self, mode: str, text: str) -> None:
        try:
            with open(self.path, mode, encoding="utf-8") as file:
                file.write(text)
        except OSError as error:
            raise UsageError(f"cannot write {self.path}: {error.strerror}") from error
