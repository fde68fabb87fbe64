"""Tells a model that reads whole documents, such as a summariser, from a translation model."""

import re
from pathlib import Path

from fairseq import utils
from fairseq.models.bart import BARTModel
from fairseq.models.fconv_self_att import FConvModelSelfAtt

from fairseq_plugin.loading.models import LoadedModels
from fairseq_plugin.text.languages import language_of

DOCUMENT_NAMES = re.compile(r"article|doc|story|sum|abstract|highlight|headline|title", re.I)
# A translation is about as long as its source. Gigaword's headlines are a quarter of theirs.
LARGEST_RATIO = 3


def reads_documents(loaded: LoadedModels, has_gpt2_bpe: bool) -> bool:
    model, trained = loaded.models[0], loaded.saved_cfg.task
    # A model that was trained on cut sources reads documents, and so does Meta's BART.
    if getattr(trained, "truncate_source", False) or (
        has_gpt2_bpe and isinstance(model, BARTModel)
    ):
        return True
    names = [getattr(loaded.cfg.task, key, None) for key in ("source_lang", "target_lang")]
    if all(map(language_of, names)):
        return False
    # Names such as `source` and `target` say nothing, so the model and its data have to.
    return (
        isinstance(model, BARTModel | FConvModelSelfAtt)  # The latter writes stories from prompts.
        or any(DOCUMENT_NAMES.search(name or "") for name in names)
        or _has_unequal_sides(getattr(loaded.cfg.task, "data", None) or "", *names)
    )


def _has_unequal_sides(data: str, source: str | None, target: str | None) -> bool:
    """Compare the sizes of the binarised training data, if the data folder has any."""
    files = [*Path(utils.split_paths(data)[0]).glob("train*.bin")]
    less, more = sorted(
        sum(file.stat().st_size for file in files if file.stem.endswith(f".{name}"))
        for name in (source, target)
    )
    return more > LARGEST_RATIO * less > 0
