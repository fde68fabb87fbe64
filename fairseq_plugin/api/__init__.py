"""What `fairseq_plugin.load` returns: the pipeline of `--input-file`, for Python's values."""

from fairseq_plugin.api.model import Model
from fairseq_plugin.api.results import Hypothesis, Result, Transcript, Word

__all__ = ["Hypothesis", "Model", "Result", "Transcript", "Word"]
