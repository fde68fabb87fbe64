"""`--task kaldi_speech`: a speech model's outputs, and the audio or Kaldi folder to decode."""

from dataclasses import dataclass, field
from typing import Any, NoReturn, Optional

from fairseq.data import Dictionary
from fairseq.dataclass import FairseqDataclass
from fairseq.tasks import FairseqTask, register_task
from omegaconf import MISSING

from fairseq_plugin.errors import UsageError
from fairseq_plugin.options.fields import option

NAME = "kaldi_speech"
# fairseq's tasks that list audio files in SUBSET.tsv.
MANIFEST_TASKS = ("audio_finetuning", "audio_pretraining", "hubert_pretraining")
MOST_TARGETS = 10**6


# fairseq reads `Optional`, and not `| None`.
@dataclass
class KaldiSpeechConfig(FairseqDataclass):
    data: str = field(default=MISSING, metadata={"help": "audio files, or a Kaldi data folder"})
    dictionary: Optional[str] = option(  # noqa: UP045
        None, "the fairseq dictionary that names the outputs (default: the checkpoint's own)"
    )
    target_lang: Optional[str] = option(  # noqa: UP045
        None, "the language of an MMS model, whose adapter and dictionary are then used"
    )
    num_targets: int = option(0, "the number of outputs, for a model with no dictionary")
    allow_pipes: bool = option(False, "run the commands in wav.scp")
    sample_rate: int = option(0, "in Hz (default: the checkpoint's, or 16000)")
    cmvn: str = option(
        "auto", "how features are normalised: auto, speaker, utterance, none, or a file of stats"
    )
    norm_vars: bool = option(False, "Kaldi's statistics scale the variance too, as in apply-cmvn")


@register_task(NAME, dataclass=KaldiSpeechConfig)
class KaldiSpeechTask(FairseqTask):
    source_dictionary = None

    def __init__(self, cfg: KaldiSpeechConfig):
        super().__init__(cfg)
        self.state.add_factory("target_dictionary", lambda: given_dictionary(cfg))

    @property
    def target_dictionary(self) -> Dictionary:
        return self.state.target_dictionary

    @property
    def num_targets(self) -> int:
        return len(self.target_dictionary)

    def load_dataset(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UsageError(f"--task {NAME} is for fairseq-generate only")

    build_dataset_for_inference = get_interactive_tokens_and_lengths = load_dataset


class Numbered(Dictionary):
    """Outputs with no names. None of them is special, so all are printed."""

    def __init__(self, size: int):
        super().__init__()
        self.symbols = [str(number) for number in range(size)]
        self.indices = {symbol: number for number, symbol in enumerate(self.symbols)}
        self.count = [1] * size

    def string(self, tensor: Any, *args: Any, **kwargs: Any) -> str:
        return " ".join(str(int(token)) for token in tensor)


def given_dictionary(settings: Any) -> Dictionary | None:
    if settings.dictionary and settings.num_targets:
        raise UsageError("--dictionary and --num-targets: choose one")
    if not 0 <= settings.num_targets <= MOST_TARGETS:
        raise UsageError(f"--num-targets must be from 1 to {MOST_TARGETS:,}")
    if settings.num_targets:
        return Numbered(settings.num_targets)
    try:
        return Dictionary.load(settings.dictionary) if settings.dictionary else None
    except OSError as error:
        raise UsageError(f"cannot read {settings.dictionary}: {error.strerror}") from None


def name_of(cfg: Any) -> str:
    return getattr(cfg.task, "_name", None) or cfg.task.task
