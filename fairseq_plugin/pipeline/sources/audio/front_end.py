"""Makes the models' input, a waveform or features, from blocks of audio."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from fairseq.data.audio import audio_utils
from fairseq.data.audio.feature_transforms.utterance_cmvn import UtteranceCMVN
from fairseq.models.speech_to_text.s2t_transformer import Conv1dSubsampler

from fairseq_plugin.errors import UsageError
from fairseq_plugin.loading.models import LoadedModels
from fairseq_plugin.notices import notice, warn
from fairseq_plugin.speech import task as speech_task
from fairseq_plugin.speech.acoustic import acoustic, chunks
from fairseq_plugin.speech.acoustic.chunks import Input, LongInput
from fairseq_plugin.speech.audio.reader import Blocks, SizeError
from fairseq_plugin.speech.kaldi import matrices as kaldi_matrices
from fairseq_plugin.speech.kaldi.data_folders import DataFolder

FRAMES_A_SECOND = 100  # of features, as Kaldi and fairseq make them
# Longer inputs are scored in chunks. LibriSpeech's longest utterance, of 35 s, is heard whole.
LONGEST_WHOLE_SECONDS = 40
# An attention decoder needs the whole input, whose cost grows with the square of its length.
LONGEST_FOR_A_DECODER_SECONDS = 300


class FrontEnd:
    """Knows the rate, the sizes and the normalisation that the models expect."""

    def __init__(self, loaded: LoadedModels, has_frame_scores: bool):
        models, settings = loaded.models, loaded.cfg.task
        if len(kinds := set(map(acoustic.takes_waveform, models))) > 1:
            raise UsageError("models of waveforms and models of features cannot form an ensemble")
        self.takes_waveform = kinds.pop()
        trained = {getattr(each.training_task, "sample_rate", 0) or 0 for each in models} - {0}
        given = settings.sample_rate if speech_task.name_of(loaded.cfg) == speech_task.NAME else 0
        if given < 0 or len(rates := trained | {given} - {0}) > 1:
            hertz = " and ".join(map(str, sorted(trained))) or "a positive number of"
            raise UsageError(f"the sample rates do not agree: the checkpoints need {hertz} Hz")
        self.sample_rate: int = rates.pop() if rates else 16000
        self.per_second = self.sample_rate if self.takes_waveform else FRAMES_A_SECOND
        self.shortest = max(sum(acoustic.waveform_geometry(each) or [1]) for each in models)
        self.takes_chunks = has_frame_scores
        seconds = LONGEST_WHOLE_SECONDS if has_frame_scores else LONGEST_FOR_A_DECODER_SECONDS
        self.longest = seconds * self.per_second
        wishes = set(map(acoustic.wants_normalised_audio, models))
        self.normalises = wishes == {True}  # If they differ, the frame scorer serves each.
        if len(wishes) > 1 and not has_frame_scores:
            raise UsageError("only some of the ensemble's models were trained on normalised audio")
        subsamplers = (part for part in models[0].modules() if isinstance(part, Conv1dSubsampler))
        self.width: Any = next((each.conv_layers[0].in_channels for each in subsamplers), None)

    def check_size(self, size: int, owner: str) -> None:
        if size < self.shortest:
            unit = "samples" if self.takes_waveform else "frames"
            raise SizeError(
                f"{owner} is too short: it has {size} {unit}, and the model needs {self.shortest}"
            )
        if size > self.longest and not self.takes_chunks:
            raise SizeError(
                f"{owner} is too long: the limit is {LONGEST_FOR_A_DECODER_SECONDS} s for a "
                "decoder, so cut it with `segments`, or use a CTC head with --generator ctc"
            )

    def size_of(self, samples: int) -> int:
        """Return the input's length for this much audio. A frame of features covers 25 ms."""
        window, shift = self.sample_rate // 40, self.sample_rate // FRAMES_A_SECOND
        return samples if self.takes_waveform else max(0, (samples - window) // shift + 1)

    def from_audio(self, blocks: Blocks, owner: str) -> Input:
        """Return the waveform, or filterbanks that still lack their CMVN."""
        if not self.takes_waveform:
            return self.gather(lambda: self._filterbanks(blocks()), owner)
        waveform = self.gather(blocks, owner)
        return chunks.normalised(waveform) if self.normalises else waveform

    def gather(self, blocks: Blocks, owner: str) -> Input:
        """Join the blocks, unless they are too long to be heard whole."""
        held, size = [], 0
        for block in blocks():
            held.append(block)
            if (size := size + len(block)) > self.longest:
                break
        self.check_size(size, owner)
        if size > self.longest:
            return LongInput.measure(lambda: map(torch.from_numpy, blocks()))
        return torch.from_numpy(np.concatenate(held))

    def _filterbanks(self, blocks: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
        """Compute them as fairseq's speech-to-text recipes do, on 16-bit values."""
        held = np.zeros(0, np.float32)
        for block in blocks:
            held = np.concatenate([held, block * 2**15])
            if frames := self.size_of(len(held)):
                rate = self.sample_rate
                yield audio_utils._get_torchaudio_fbank(held[None], rate, self.width or 80)
                held = held[frames * (rate // FRAMES_A_SECOND) :]

    def check_width(self, features: np.ndarray, owner: str) -> None:
        if features.ndim != 2:
            raise UsageError(f"{owner}: its features are a vector, not a matrix")
        if len(features) and self.width not in (None, features.shape[1]):
            raise UsageError(
                f"{owner} has {features.shape[1]} features a frame, but the model has {self.width}"
            )


class Cmvn:
    """Normalises the mean and the variance of features, as `--cmvn` says."""

    def __init__(self, settings: Any, folder: DataFolder | None = None):
        self.kind, self.norm_vars = settings.cmvn, settings.norm_vars
        if self.kind == "auto":
            without_stats = "none" if folder and folder.has("feats.scp") else "utterance"
            self.kind = "speaker" if folder and folder.has("cmvn.scp") else without_stats
            notice(f"features are normalised as by --cmvn {self.kind}")
        if self.kind in ("none", "utterance") and self.norm_vars:
            warn(f"--norm-vars: no effect with --cmvn {self.kind}")
        self.stats, self.speakers = {}, None
        if self.kind == "speaker":
            if folder is None:
                raise UsageError("--cmvn speaker needs a Kaldi data folder with a cmvn.scp")
            self.stats = folder.matrices("cmvn.scp")
            self.speakers = folder.table("utt2spk") if folder.has("utt2spk") else None

    def locations(self) -> list[str]:
        """Return every place from which it may read statistics."""
        is_file = self.kind not in ("none", "utterance", "speaker")
        return [self.kind] if is_file else list(self.stats.values())

    def location(self, key: str) -> str:
        """Return where its statistics are. Without utt2spk, cmvn.scp is keyed by utterance."""
        if self.kind != "speaker":
            return self.kind
        if self.speakers is not None and key not in self.speakers:
            raise UsageError(f"utterance {key} is not in utt2spk")
        speaker = key if self.speakers is None else self.speakers[key]
        if speaker not in self.stats:
            why = ", and there is no utt2spk" if self.speakers is None else ""
            raise UsageError(f"utterance {key}: cmvn.scp has no statistics for {speaker}{why}")
        return self.stats[speaker]

    def __call__(self, features: Input, key: str) -> Input:
        if self.kind == "none":
            return features
        if isinstance(features, LongInput):
            if self.kind == "utterance":
                return chunks.normalised(features)
            return features.standardised(*self._statistics(key, len(features.mean)))
        if self.kind == "utterance":
            return torch.from_numpy(UtteranceCMVN()(features.numpy()))
        mean, deviation = self._statistics(key, features.size(1))
        return (features - mean) / deviation

    def _statistics(self, key: str, width: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the mean to subtract, and the deviation to divide by."""
        owner = f"utterance {key}: CMVN"
        stats = torch.from_numpy(kaldi_matrices.read(self.location(key), owner)).double()
        if stats.shape != (2, width + 1) or stats[0, -1] < 1:
            raise UsageError(f"{owner}: {self.location(key)} has no statistics of {width} features")
        mean, squares = stats[:, :-1] / stats[0, -1]
        deviation = (squares - mean**2).clamp(min=1e-20).sqrt()
        return mean.float(), deviation.float() if self.norm_vars else torch.ones(())
