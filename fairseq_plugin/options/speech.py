"""Options for frame scores and Kaldi tables."""

from dataclasses import dataclass


@dataclass
class SpeechOptions:
    def check_speech(self) -> None:
        pass
