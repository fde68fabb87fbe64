"""`--task text_translation`: translation from two dictionaries, with no binarised data."""

from typing import Any

from fairseq.tasks import register_task
from fairseq.tasks.translation import TranslationConfig, TranslationTask

from fairseq_plugin.errors import UsageError


@register_task("text_translation", dataclass=TranslationConfig)
class TextTranslationTask(TranslationTask):
    def load_dataset(self, split: str, *args: Any, **kwargs: Any) -> None:
        raise UsageError("--task text_translation needs --input-file")
