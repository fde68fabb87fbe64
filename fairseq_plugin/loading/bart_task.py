"""Runs BART as fairseq's hub does: `<s>` starts both sides, and a long source is cut."""

from dataclasses import dataclass
from typing import Any

from fairseq.tasks import register_task
from fairseq.tasks.translation import TranslationConfig, TranslationTask
from omegaconf import OmegaConf

from fairseq_plugin.loading import folders
from fairseq_plugin.loading.checkpoints import Preview
from fairseq_plugin.options.fields import option

NAME = "bart_generation"


@dataclass
class BartConfig(TranslationConfig):
    prepend_bos: bool = option(False, "start each line of text, and its output, with <s>")


@register_task(NAME, dataclass=BartConfig)
class BartTask(TranslationTask):
    def inference_step(
        self, generator: Any, models: Any, sample: Any, prefix_tokens: Any = None, **more: Any
    ) -> Any:
        source = sample["net_input"]["src_tokens"]
        # Binarised data stays as it was written, which is usually without <s>.
        if prefix_tokens is None and self.cfg.prepend_bos and not self.datasets:
            prefix_tokens = source.new_full((len(source), 1), self.target_dictionary.bos())
        return super().inference_step(generator, models, sample, prefix_tokens, **more)


def suits(cfg: Any, checkpoint: Preview) -> bool:
    """Say whether this is Meta's BART, and not another model that only has its architecture."""
    return folders.is_bart(checkpoint) and getattr(cfg.bpe, "_name", None) == "gpt2"


def settings(task: Any) -> Any:
    plain: Any = OmegaConf.to_container(task, resolve=True)
    return OmegaConf.create(plain | {"_name": NAME, "prepend_bos": True, "truncate_source": True})
