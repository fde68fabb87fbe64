"""Drives flashlight-text's lexicon decoder, with the settings of fairseq's wav2vec recipes."""

import math
import tempfile
from typing import Any, NamedTuple

import numpy as np

from fairseq_plugin.errors import UsageError
from fairseq_plugin.formats import accents
from fairseq_plugin.speech.ctc import lexicon, ngram_models
from fairseq_plugin.speech.ctc.paths import Alphabet, Tokens, Transcript

UNKNOWN = "<unk>"
MOST_TOKENS_A_FRAME = 100


class Language(NamedTuple):
    """What is loaded once."""

    symbols: tuple[str, ...]
    blank: int
    lm_path: str | None
    lexicon_path: str | None


class BeamSettings(NamedTuple):
    beam: int
    threshold: float
    lm_weight: float  # of log10 probabilities, as in flashlight and fairseq
    word_score: float
    nbest: int


class LexiconSearch:
    def __init__(self, language: Language):
        from flashlight.lib.text import decoder, dictionary

        self.library = decoder
        self.alphabet = alphabet = Alphabet(language.symbols, language.blank)
        self.silence = alphabet.blank if alphabet.separator is None else alphabet.separator
        spellings, self.warnings = _lexicon(language, alphabet)
        self.words = list(dict.fromkeys([UNKNOWN, *(word for word, _ in spellings)]))
        numbers = {word: number for number, word in enumerate(self.words)}
        self.lm = decoder.ZeroLM()
        if language.lm_path:
            self.lm = _kenlm(language.lm_path, dictionary.Dictionary(self.words))
        # Inside a word, a hypothesis is charged the score of the best word that it may become.
        self.trie, start = decoder.Trie(len(alphabet.symbols), self.silence), self.lm.start(False)
        for word, tokens in spellings:
            self.trie.insert(tokens, numbers[word], self.lm.score(start, numbers[word])[1])
        self.trie.smear(decoder.SmearingMode.MAX)

    def search(self, scores: np.ndarray, settings: BeamSettings, offset: int) -> list[Transcript]:
        """Return the best transcripts of `[frames, outputs]`, which start at frame `offset`."""
        options = self.library.LexiconDecoderOptions(
            beam_size=settings.beam,
            beam_size_token=min(scores.shape[1], MOST_TOKENS_A_FRAME),
            beam_threshold=settings.threshold,
            lm_weight=settings.lm_weight,
            word_score=settings.word_score,
            unk_score=-math.inf,
            sil_score=0,
            log_add=False,
            criterion_type=self.library.CriterionType.CTC,
        )
        special = (self.silence, self.alphabet.blank, self.words.index(UNKNOWN))
        decoder = self.library.LexiconDecoder(options, self.trie, self.lm, *special, [], False)
        scores = np.ascontiguousarray(scores, np.float32)  # The library takes a bare address.
        distinct: dict[tuple[int, ...], Any] = {}
        for result in decoder.decode(scores.ctypes.data, *scores.shape):
            distinct.setdefault(tuple(word for word in result.words if word >= 0), result)
            if len(distinct) == settings.nbest:
                break
        return [self._transcript(each, scores, offset) for each in distinct.values()]

    def _written(self, word: str) -> str:
        """Compose a word's accents, unless the model too writes them apart."""
        return word if set(word).issubset(self.alphabet.symbols) else accents.composed(word)

    def _transcript(self, result: Any, scores: np.ndarray, offset: int) -> Transcript:
        # The library adds a step before the first frame and one after the last.
        path, labels = np.array(result.tokens[1:-1]), np.array(result.words[1:-1])
        on_path = scores[np.arange(len(path)), path]
        tokens = Tokens.of(path, on_path, self.alphabet.blank, offset)
        last_frames = np.flatnonzero(labels >= 0)
        ends = np.searchsorted(tokens.starts, last_frames + offset, "right").tolist()
        words = []
        for label, start, end in zip(labels[last_frames], [0, *ends], ends, strict=False):
            spoken = [index for index in range(start, end) if tokens.symbols[index] != self.silence]
            words.append(tokens.word(self._written(self.words[label]), spoken or [end - 1]))
        return Transcript(result.score, tokens, words)


def _lexicon(language: Language, alphabet: Alphabet) -> lexicon.Lexicon:
    words = ngram_models.vocabulary(language.lm_path) if language.lm_path else None
    if language.lexicon_path:
        return lexicon.read(language.lexicon_path, alphabet, words)
    return lexicon.spelt_with_letters(words or [], alphabet, language.lm_path or "")


def _kenlm(path: str, words: Any) -> Any:
    from flashlight.lib.text.decoder.kenlm import KenLM

    try:
        try:
            return KenLM(path, words)
        except (RuntimeError, UnicodeError):
            if ngram_models.is_binary(path):
                raise
        # A copy of a large model takes minutes, so it is made only if KenLM needs it.
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".arpa") as copy:
            ngram_models.write_for_kenlm(path, copy)  # type: ignore[arg-type]
            copy.flush()
            return KenLM(copy.name, words)
    except (RuntimeError, UnicodeError) as error:
        cause = str(error).partition("\n")[2] or str(error)  # after KenLM's own source line
        raise UsageError(f"--lm-path: KenLM cannot load {path}: {cause[:300]}") from None
