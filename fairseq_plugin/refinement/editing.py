"""The models that grow a draft from nothing: the insertion and the Levenshtein transformer."""

from typing import Any

import torch
from fairseq.models.nat import insertion_transformer, levenshtein_utils
from torch import Tensor
from torch.nn import functional

from fairseq_plugin.refinement.decoder import ParallelDecoder
from fairseq_plugin.refinement.loop import Drafts, Refiner, same_tokens

# fairseq lets a Levenshtein draft grow to at least this, however short its source.
LEAST_ROOM = 10


class Editor(Refiner):
    """Starts each draft as `<s> </s>`."""

    def start(self) -> Drafts:
        sentences = torch.arange(len(self.source_lengths))
        tokens = torch.tensor([self.settings.bos, self.settings.eos]).repeat(len(sentences), 1)
        return Drafts(tokens, torch.zeros_like(tokens, dtype=torch.float32), sentences)

    def _lengths(self, drafts: Drafts) -> Tensor:
        return (drafts.tokens != self.settings.pad).sum(1)

    def _within_positions(self, insertions: Tensor, drafts: Drafts) -> Tensor:
        """Lower the `[R, T - 1]` insertions in each gap so that no draft outgrows the models."""
        room = (self.settings.longest - self._lengths(drafts)).unsqueeze(1)
        real = insertions * (drafts.tokens[:, 1:] != self.settings.pad)
        return functional.pad(torch.minimum(real.cumsum(1), room), (1, 0)).diff()


def _gaps(features: Tensor) -> Tensor:
    # [R, T, D] -> [R * (T - 1), 2D]: each gap's two neighbours
    return torch.cat([features[:, :-1], features[:, 1:]], 2).flatten(0, 1)


class Insertion(Editor):
    """Predicts one word for each gap between two tokens. Predicting pad inserts nothing."""

    def step(self, drafts: Drafts, iteration: int) -> list[Drafts]:
        ensemble, pad = self.ensemble, self.settings.pad
        is_gap = drafts.tokens[:, 1:] != pad
        places = ensemble.send(is_gap.flatten().nonzero().squeeze(1))
        tokens, sentences = ensemble.send(drafts.tokens), ensemble.send(drafts.sentences)
        best = ensemble.best(
            [
                _gaps(member.features(tokens, sentences, member.decoder.layers))[places]
                for member in ensemble.members
            ],
            lambda member, gaps: member.word_logits(member.decoder.pool_out(gaps)),
            penalty=(pad, self.settings.eos_penalty),
        )
        found_scores, found_words = ensemble.fetch(*best)
        words = torch.full_like(is_gap, pad, dtype=torch.long).masked_scatter(is_gap, found_words)
        scores = torch.zeros_like(is_gap, dtype=torch.float32).masked_scatter(is_gap, found_scores)
        words.masked_fill_(self._within_positions(words != pad, drafts) == 0, pad)
        tokens, scores = insertion_transformer._apply_ins_words(
            drafts.tokens, drafts.scores, words, scores, pad
        )
        return [Drafts(tokens, scores, drafts.sentences)]


class Levenshtein(Editor):
    """Deletes words, opens placeholders, and fills them.

    Only opening placeholders changes a shape, and so only that must be done on the host. One trip
    to the device therefore fills this iteration's placeholders, and also plans the next
    iteration's deletions and placeholders.
    """

    def start(self) -> Drafts:
        drafts = super().start()
        self.plans: dict[int, tuple[Tensor, ...]] = {}  # by sentence, a row of what `_plan` gives
        sent = self.ensemble.send(drafts.tokens), self.ensemble.send(drafts.sentences)
        self._keep(drafts.sentences, *self.ensemble.fetch(*self._plan(*sent)))
        return drafts

    def step(self, drafts: Drafts, iteration: int) -> list[Drafts]:
        settings, before, stages = self.settings, drafts, []
        width = drafts.tokens.size(1)
        plans = [self.plans[sentence] for sentence in drafts.sentences.tolist()]
        deletions = torch.stack([_fitted(deleted, width) for deleted, _, _ in plans]).bool()
        placeholders = torch.stack([_fitted(opened, width - 1) for _, opened, _ in plans])
        # A plan made from NaN inserts nothing, which would pass for an empty translation.
        failed = torch.stack([is_nan for _, _, is_nan in plans]).unsqueeze(1)
        drafts = drafts._replace(scores=drafts.scores.masked_fill(failed, torch.nan))

        # As in fairseq, a stage that no draft of the batch can take is left out of the history.
        if (self._lengths(drafts) > 2).any():
            tokens, scores = self._delete(drafts.tokens, drafts.scores, deletions)
            stages.append(drafts := Drafts(tokens, scores, drafts.sentences))

        limits = (self.source_lengths[drafts.sentences] * settings.max_ratio).long()
        limits = limits.clamp(min=LEAST_ROOM).unsqueeze(1)
        can_grow = self._lengths(drafts).unsqueeze(1) < limits
        if can_grow.any():
            counts = self._within_positions(torch.minimum(placeholders, limits) * can_grow, drafts)
            tokens, scores = levenshtein_utils._apply_ins_masks(
                drafts.tokens.clone(),
                drafts.scores.clone(),
                counts,
                settings.pad,
                settings.unk,
                settings.eos,
            )
            stages.append(drafts := Drafts(tokens, scores, drafts.sentences))

        # A draft that came back to where it was has the same plan again.
        is_open = drafts.tokens == settings.unk
        moved = is_open.any(1) | ~same_tokens(before.tokens, drafts.tokens, settings.pad)
        if moved.any():
            filled = self._fill_and_plan(drafts, moved, iteration + 1 < settings.iterations)
            stages += [filled] if is_open.any() else []
        return stages

    def longest(self, sentence: int) -> int:
        room = max(int(self.source_lengths[sentence] * self.settings.max_ratio), LEAST_ROOM)
        return min(room, self.settings.longest)

    def _fill_and_plan(self, drafts: Drafts, rows: Tensor, plans: bool) -> Drafts:
        ensemble = self.ensemble
        is_open = drafts.tokens == self.settings.unk
        tokens, sentences = (
            ensemble.send(drafts.tokens[rows]),
            ensemble.send(drafts.sentences[rows]),
        )
        places = ensemble.send(is_open[rows].flatten().nonzero().squeeze(1))
        scores, words = torch.empty(0), torch.empty(0, dtype=torch.long)
        if len(places):
            features = self._features(tokens, sentences, "layers", 2)
            scores, words = ensemble.best(
                [each.flatten(0, 1)[places] for each in features],
                ParallelDecoder.word_logits,
            )
            tokens = tokens.flatten().index_copy(0, places, words).view_as(tokens)
        plan = self._plan(tokens, sentences) if plans else ()
        scores, words, *fetched_plan = ensemble.fetch(scores, words, *plan)
        if plans:
            self._keep(drafts.sentences[rows], *fetched_plan)
        return Drafts(
            drafts.tokens.masked_scatter(is_open, words),
            drafts.scores.masked_scatter(is_open, scores),
            drafts.sentences,
        )

    def _plan(self, tokens: Tensor, sentences: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return which words to delete, how many placeholders to open, and which drafts gave NaN.

        Their shapes are `[R, T]`, `[R, T - 1]` and `[R]`. The gaps are those left after deleting.
        """
        deletions = torch.zeros_like(tokens)
        if tokens.size(1) > 2:
            _, deletions = self.ensemble.best(
                [each.flatten(0, 1) for each in self._features(tokens, sentences, "layers_del", 0)],
                lambda member, hidden: hidden @ member.decoder.embed_word_del.weight.T,
            )
            deletions = deletions.view_as(tokens)
            tokens, _ = self._delete(tokens, None, deletions.bool())
        scores, placeholders = self.ensemble.best(
            [_gaps(each) for each in self._features(tokens, sentences, "layers_msk", 1)],
            lambda member, gaps: gaps @ member.decoder.embed_mask_ins.weight.T,
            penalty=(0, self.settings.eos_penalty),
        )
        is_nan = scores.view(len(tokens), -1)[:, 0].isnan()
        return deletions, placeholders.view(len(tokens), -1), is_nan

    def _keep(self, sentences: Tensor, *plan: Tensor) -> None:
        self.plans.update(zip(sentences.tolist(), zip(*plan, strict=True), strict=True))

    def _features(self, tokens: Tensor, sentences: Tensor, stack: str, head: int) -> list[Tensor]:
        """Return each model's states for a head, which may have its own layers and early exit."""

        def layers(decoder: Any) -> Any:
            return (getattr(decoder, stack) or decoder.layers)[: decoder.early_exit[head]]

        members = self.ensemble.members
        return [member.features(tokens, sentences, layers(member.decoder)) for member in members]

    def _delete(self, tokens: Tensor, scores: Tensor | None, which: Tensor) -> tuple[Tensor, Any]:
        symbols = self.settings.pad, self.settings.bos, self.settings.eos
        return levenshtein_utils._apply_del_words(tokens, scores, None, which, *symbols)[:2]


def _fitted(plan: Tensor, width: int) -> Tensor:
    """Cut off or add padding, since the plan was made in a batch of another width."""
    return functional.pad(plan, (0, width - len(plan)))
