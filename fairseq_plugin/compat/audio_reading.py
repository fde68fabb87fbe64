"""Reading audio without the `speech` extra names all that is to be installed."""

import functools
from importlib.util import find_spec
from typing import Any

from fairseq.data.audio import audio_utils

from fairseq_plugin.compat.optional_audio import require


def apply() -> bool:
    if find_spec("soundfile"):
        return False
    read = audio_utils.get_waveform

    @functools.wraps(read)
    def require_and_read(*args: Any, **kwargs: Any) -> Any:
        require("soundfile")
        return read(*args, **kwargs)

    audio_utils.get_waveform = require_and_read
    return True
