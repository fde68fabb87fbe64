"""Turns text into a model's subwords and back, by `--tokenizer`, `--bpe` and `--remove-bpe`."""

import copyreg
from dataclasses import dataclass, replace
from typing import Any

from fairseq.data.encoders.gpt2_bpe_utils import Encoder
from fairseq.data.encoders.moses_tokenizer import MosesTokenizer
from fairseq.data.encoders.sentencepiece_bpe import SentencepieceBPE
from omegaconf import OmegaConf

from fairseq_plugin.errors import UsageError

# In these encodings, the space before a word is part of its first token.
SPACED_ENCODINGS = ("GPT2BPE", "HuggingFaceByteLevelBPE")
# These are the packages of the `text` extra.
PACKAGES = ("sacremoses", "sentencepiece", "subword_nmt")

# GPT-2's encoder holds a module, which could not be pickled for a worker process.
copyreg.pickle(Encoder, lambda own: (Encoder, (own.encoder, [*own.bpe_ranks], own.errors)))


@dataclass(frozen=True)
class Subwords:
    """A tokenizer, a BPE and a way to join subwords. Without any, text stays as it is."""

    tokenizer: Any = None
    target_tokenizer: Any = None
    bpe: Any = None
    post_process: str | None = None

    @classmethod
    def of(cls, cfg: Any, task: Any) -> "Subwords":
        try:
            tokenizer, bpe = task.build_tokenizer(cfg.tokenizer), task.build_bpe(cfg.bpe)
        except ImportError as error:
            # fairseq raises an error of its own in place of Python's, which names the package.
            if (name := getattr(error.__context__ or error, "name", None)) not in PACKAGES:
                raise
            raise UsageError(f'this needs {name}: pip install "fairseq-plugin[text]"') from error
        subwords = cls(tokenizer, tokenizer, bpe, cfg.common_eval.post_process)
        return subwords.with_target_rules(cfg, task)

    def with_target_rules(self, cfg: Any, task: Any) -> "Subwords":
        """Give Moses a tokenizer for the target, since its rules depend on the language."""
        if getattr(cfg.tokenizer, "_name", None) != "moses":
            return self
        for_target = OmegaConf.merge(cfg.tokenizer, {"source_lang": cfg.tokenizer.target_lang})
        return replace(self, target_tokenizer=task.build_tokenizer(for_target))

    def for_languages(self, source: str, target: str, task: Any) -> "Subwords":
        """Return these with Moses' rules for another pair."""
        if not isinstance(self.tokenizer, MosesTokenizer):
            return self
        tokenizer, for_target = (
            task.build_tokenizer(
                OmegaConf.merge(self.tokenizer.cfg, {"source_lang": read, "target_lang": target})
            )
            for read in (source, target)
        )
        return replace(self, tokenizer=tokenizer, target_tokenizer=for_target)

    @property
    def space(self) -> str:
        """The text to put before a phrase so that it is encoded as in the middle of a line."""
        return " " * (type(self.bpe).__name__ in SPACED_ENCODINGS)

    def encode(self, line: str) -> str:
        for step in (self.tokenizer, self.bpe):
            line = line if step is None else step.encode(line)
        return line

    def encode_target(self, line: str) -> str:
        for step in (self.target_tokenizer, self.bpe):
            line = line if step is None else step.encode(line)
        return line

    def decode(self, line: str) -> str:
        """Undo the encoding of a line to which `post_process` has been applied."""
        # To join SentencePiece's subwords a second time would delete every space.
        is_joined = self.post_process == "sentencepiece" and type(self.bpe) is SentencepieceBPE
        for step in (None if is_joined else self.bpe, self.tokenizer):
            line = line if step is None else step.decode(line)
        return line
