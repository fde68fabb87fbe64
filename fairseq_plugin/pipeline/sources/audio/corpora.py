"""Lists the utterances of audio files, a Kaldi data folder, a manifest or a task's own dataset.

Only their names are held. Each input is read when its turn comes.
"""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePath
from typing import Any

from fairseq.data import data_utils

from fairseq_plugin.engine import samples
from fairseq_plugin.errors import UsageError, as_usage_error
from fairseq_plugin.formats.lines import numbered_lines, place
from fairseq_plugin.loading import speech_checkpoints
from fairseq_plugin.loading.models import LoadedModels
from fairseq_plugin.notices import warn
from fairseq_plugin.pipeline.sources.audio.checks import writes_for_kaldi
from fairseq_plugin.pipeline.sources.audio.front_end import Cmvn, FrontEnd
from fairseq_plugin.speech import task as speech_task
from fairseq_plugin.speech.acoustic.chunks import Input
from fairseq_plugin.speech.audio import folders as audio_folders
from fairseq_plugin.speech.audio.reader import AudioReader, Blocks, Clip
from fairseq_plugin.speech.kaldi import matrices as kaldi_matrices
from fairseq_plugin.speech.kaldi.data_folders import TABLES, DataFolder, is_data_folder

MP3_BYTES_A_SECOND = 16_000  # at 128 kbit/s. It only sizes windows, so a guess will do.


class Corpus:
    front_end: FrontEnd
    entries: Mapping[str, Any]  # by key
    references: Mapping[str, str] = {}
    has_token_references = False  # as the model would write them, before --bpe is undone
    numbers: Mapping[str, int] = {}  # what fairseq would print in place of each key
    ids: Mapping[str, Any] = {}  # what the results have in place of each key
    keeps_going = False  # whether a bad utterance gets an error record, instead of ending the run

    def files(self) -> Iterator[str]:
        """Yield the files that it reads, which no output may replace."""
        return iter(())

    def files_of(self, keys: Iterable[str]) -> Iterator[str]:
        """Yield at least the files that hold these utterances."""
        return self.files()

    def check(self, key: str) -> int | None:
        """Check what can be known without reading the input, and return its size if that can."""
        return None

    def read(self, key: str) -> Input:
        raise NotImplementedError


def corpus_of(loaded: LoadedModels, front_end: FrontEnd) -> Corpus:
    name = speech_task.name_of(loaded.cfg)
    if name == speech_task.NAME:
        kind = KaldiCorpus if is_data_folder(str(loaded.cfg.task.data)) else AudioFiles
        return kind(loaded, front_end)
    return (ManifestCorpus if name in speech_task.MANIFEST_TASKS else TaskCorpus)(loaded, front_end)


class AudioCorpus(Corpus):
    """A corpus of audio clips. A model of features gets their filterbanks."""

    def __init__(
        self,
        loaded: LoadedModels,
        front_end: FrontEnd,
        converts: bool,
        folder: DataFolder | None = None,
    ):
        self.front_end, self.reader = front_end, AudioReader(front_end.sample_rate, converts)
        self.lists: list[str] = []  # the tables, the manifest or the labels
        settings = loaded.cfg.task
        self.cmvn = None if front_end.takes_waveform else Cmvn(settings, folder)
        is_ours = speech_task.name_of(loaded.cfg) == speech_task.NAME
        if is_ours and self.cmvn is None and (settings.cmvn != "auto" or settings.norm_vars):
            warn("--cmvn, --norm-vars: no effect on a model of waveforms")
        if is_ours and loaded.cfg.dataset.gen_subset != "test":
            warn("--gen-subset: only names the results, since the data is the subset")

    def files(self) -> Iterator[str]:
        yield from self.lists
        yield from self.files_of(self.entries)
        if self.cmvn:
            yield from map(_archive_of, self.cmvn.locations())

    def files_of(self, keys: Iterable[str]) -> Iterator[str]:
        for entry in map(self.entries.__getitem__, keys):
            yield from [_archive_of(entry)] if isinstance(entry, str) else entry.files()

    def check(self, key: str) -> int | None:
        clip, owner = self.entries[key], f"utterance {key}"
        if self.cmvn:
            self.cmvn.location(key)
        if not isinstance(clip, Clip) or clip.is_stream:
            return None
        if (length := self.reader.length(clip, owner)) is not None:
            self.front_end.check_size(size := self.front_end.size_of(length), owner)
            return size
        if clip.end is None and os.path.isfile(clip.source):
            return os.path.getsize(clip.source) * self.front_end.per_second // MP3_BYTES_A_SECOND
        return None

    def read(self, key: str) -> Input:
        values = self._unnormalised(self.entries[key], f"utterance {key}")
        return self.cmvn(values, key) if self.cmvn else values

    def _unnormalised(self, entry: Any, owner: str) -> Input:
        if isinstance(entry, str):
            features = kaldi_matrices.read(entry, owner).astype("float32")
            self.front_end.check_width(features, owner)
            return self.front_end.gather(lambda: iter([features]), owner)
        return self.front_end.from_audio(self._blocks(entry, owner), owner)

    def _blocks(self, entry: Any, owner: str) -> Blocks:
        return self.reader.blocks(entry, owner)

    def _read_references(self, loaded: LoadedModels, folder: DataFolder) -> None:
        """Read Kaldi's `text`. Its keys have `_` where a file's name has a space."""
        if loaded.options.generator == "logprobs" or not folder.has("text"):
            return
        if not (table := folder.table("text", may_be_empty=True)):
            warn("the folder's `text` is empty, so nothing is scored")
        keys = {audio_folders.without_spaces(key): key for key in self.entries}
        self.references = {keys[key]: words for key, words in table.items() if key in keys}
        if unheard := sorted(table.keys() - keys.keys()):
            warn(f"{len(unheard)} key(s) in `text` have no utterance to score: {unheard[0]} is one")


class AudioFiles(AudioCorpus):
    """One file or a folder of them, at any rate and with any channels."""

    def __init__(self, loaded: LoadedModels, front_end: FrontEnd):
        super().__init__(loaded, front_end, converts=True)
        path = str(loaded.cfg.task.data)
        self.entries = audio_folders.clips(path, not writes_for_kaldi(loaded.options))
        self.keeps_going = os.path.isdir(path)
        if os.path.isfile(text := os.path.join(path, "text")):
            self.lists.append(text)
            self._read_references(loaded, DataFolder(path, allow_pipes=False))


class KaldiCorpus(AudioCorpus):
    def __init__(self, loaded: LoadedModels, front_end: FrontEnd):
        settings = loaded.cfg.task
        folder = DataFolder(settings.data, settings.allow_pipes)
        super().__init__(loaded, front_end, loaded.options.convert_audio, folder)
        self.lists = [os.path.join(settings.data, name) for name in TABLES]
        if folder.has("feats.scp") and not front_end.takes_waveform:
            self.entries = folder.matrices("feats.scp")
        elif folder.has("wav.scp"):
            self.entries = folder.clips()
        else:
            raise UsageError(f"{settings.data} has no wav.scp: the model needs audio")
        self._read_references(loaded, folder)


class ManifestCorpus(AudioCorpus):
    """Reads `SUBSET.tsv`, since fairseq's dataset crops its batches and demands labels."""

    has_token_references = True

    def __init__(self, loaded: LoadedModels, front_end: FrontEnd):
        cfg = loaded.cfg
        if not front_end.takes_waveform:
            raise UsageError(
                f"a model of features needs --task {speech_task.NAME} or speech_to_text"
            )
        super().__init__(loaded, front_end, loaded.options.convert_audio)
        self._warn_of_unused(cfg.task)
        manifest = os.path.join(cfg.task.data, f"{cfg.dataset.gen_subset}.tsv")
        lines = [(n, line.strip()) for n, line in numbered_lines(manifest) if line.strip()]
        root = lines[0][1] if lines else ""
        names = [line.partition("\t")[0].strip() for _, line in lines[1:]]
        keys = [PurePath(name).stem for name in names]
        if len(set(keys)) < len(keys):
            keys = [name if ":" in name else os.path.splitext(name)[0] for name in names]
        self.numbers = _numbered(keys, manifest)
        self.entries = {
            key: Clip(os.path.join(root, names[number])) for key, number in self.numbers.items()
        }
        trained = loaded.saved_cfg.task
        labels = speech_checkpoints.label_file(cfg, trained, cfg.dataset.gen_subset + ".{}")
        self.lists, self.references = [manifest, labels], {}
        if os.path.exists(labels) and loaded.options.generator != "logprobs":
            texts = [line for _, line in numbered_lines(labels)]
            if len(texts) != len(keys):  # or else a blank line is an utterance with no words
                texts = [line for line in texts if line.strip()]
            if len(texts) != len(keys):
                where = place(labels, len(texts))
                raise UsageError(f"{where}: the labels end here, for {len(keys)} utterances")
            joining = cfg.common_eval.post_process
            words = (data_utils.post_process(" ".join(each.split()), joining) for each in texts)
            self.references = dict(zip(keys, words, strict=True))

    def _warn_of_unused(self, settings: Any) -> None:
        if any(getattr(settings, f"{end}_sample_size") for end in ("min", "max")):
            warn("--min-sample-size, --max-sample-size: no effect, since every clip is heard whole")
        if settings.normalize and not self.front_end.normalises:
            warn("--normalize: no effect, since the checkpoint was trained without it")
        if settings.sample_rate not in (16000, self.front_end.sample_rate):
            warn("--sample-rate: no effect, since the checkpoint has its own")


class TaskCorpus(Corpus):
    """Reads through the task's own dataset, as for `speech_to_text`."""

    def __init__(self, loaded: LoadedModels, front_end: FrontEnd):
        self.front_end = front_end
        subset = loaded.cfg.dataset.gen_subset
        with as_usage_error(f"cannot read the subset {subset}"):
            loaded.task.load_dataset(subset, task_cfg=loaded.saved_cfg.task)
        self.dataset = dataset = loaded.task.dataset(subset)
        keys = getattr(dataset, "ids", None) or [f"{n:09}" for n in range(len(dataset))]
        self.entries = self.numbers = _numbered(keys, subset)
        if loaded.options.generator != "logprobs":
            texts = getattr(dataset, "tgt_texts", None) or ()
            self.references = dict(zip(keys, texts, strict=False))

    def files(self) -> Iterator[str]:
        return (path.partition(":")[0] for path in getattr(self.dataset, "audio_paths", ()))

    def read(self, key: str) -> Input:
        with as_usage_error(f"utterance {key}"):
            alone = self.dataset.collater([self.dataset[self.entries[key]]])
        values = samples.source(alone["net_input"])[0].numpy()
        return self.front_end.gather(lambda: iter([values]), f"utterance {key}")


def _archive_of(location: str) -> str:
    return kaldi_matrices.LOCATION.fullmatch(location)[1]  # type: ignore[index]


def _numbered(keys: list[str], where: str) -> dict[str, int]:
    for key, count in Counter(keys).items():
        if count > 1:
            raise UsageError(f"{where}: the utterance {key} is repeated")
    return {key: number for number, key in enumerate(keys)}
