"""The models that predict a length and then fill it: vanilla and iterative NAT, CMLM and CRF."""

import copy
from typing import Any

import torch
from fairseq.models.nat.cmlm_transformer import _skeptical_unmasking
from fairseq.models.nat.nonautoregressive_transformer import _uniform_assignment
from torch import Tensor, nn

from fairseq_plugin.refinement.decoder import ParallelDecoder
from fairseq_plugin.refinement.loop import Drafts, Refiner

# With --pred-length-offset, this class stands for a target as long as its source.
SAME_LENGTH_CLASS = 128


class RefineAll(Refiner):
    """Predicts a length, and then every position in each iteration."""

    def start(self) -> Drafts:
        settings = self.settings
        log_probs = self._length_log_probs()
        lengths = self._lengths(log_probs).clamp(2, settings.longest)  # [B, length beam]
        sentences = torch.arange(len(lengths)).repeat_interleave(lengths.size(1))
        last = lengths.view(-1, 1) - 1
        tokens = torch.where(torch.arange(int(last.max()) + 1) < last, settings.unk, settings.pad)
        tokens[:, 0] = settings.bos
        tokens.scatter_(1, last, settings.eos)
        # NaN gives the shortest length, which would pass for an empty translation.
        scores = torch.where(log_probs[sentences, :1].isnan(), torch.nan, 0.0)
        return Drafts(tokens, scores.repeat(1, tokens.size(1)), sentences)

    def step(self, drafts: Drafts, iteration: int) -> list[Drafts]:
        return [self._fill(drafts, drafts.tokens != self.settings.pad, copies=iteration == 0)]

    def longest(self, sentence: int) -> int:
        decoder = self.ensemble.members[0].decoder
        last_class = decoder.embed_length.num_embeddings - 1
        if decoder.pred_length_offset:
            last_class += int(self.source_lengths[sentence]) - SAME_LENGTH_CLASS
        return min(last_class, self.settings.longest)

    def _length_log_probs(self) -> Tensor:
        ensemble = self.ensemble
        logits = [
            member.decoder.forward_length(normalize=False, encoder_out=member.encoding)
            for member in ensemble.members
        ]
        return ensemble.fetch(ensemble.mix(logits))[0]

    def _lengths(self, log_probs: Tensor) -> Tensor:
        count = self.settings.length_beam
        offsets = torch.zeros_like(self.source_lengths)
        if self.ensemble.members[0].decoder.pred_length_offset:
            offsets = self.source_lengths - SAME_LENGTH_CLASS
        if self.settings.takes_likeliest_lengths:
            return log_probs.topk(min(count, log_probs.size(1))).indices + offsets.unsqueeze(1)
        likeliest = (log_probs.argmax(1) + offsets).clamp(2, self.settings.longest)
        return likeliest.unsqueeze(1) + torch.arange(count) - count // 2

    def _features(self, drafts: Drafts, copies: bool) -> list[Tensor]:
        ensemble = self.ensemble
        tokens, sentences = ensemble.send(drafts.tokens), ensemble.send(drafts.sentences)
        return [
            member.features(
                tokens,
                sentences,
                member.decoder.layers,
                self._copied(drafts) if copies and member.decoder.src_embedding_copy else None,
            )
            for member in ensemble.members
        ]

    def _copied(self, drafts: Drafts) -> Tensor:
        is_real = drafts.tokens != self.settings.pad
        spread = _uniform_assignment(self.source_lengths[drafts.sentences], is_real.sum(1))
        copied = torch.zeros_like(drafts.tokens)
        copied[:, : spread.size(1)] = spread
        return self.ensemble.send(copied.masked_fill(~is_real, 0))

    def _fill(self, drafts: Drafts, wanted: Tensor, copies: bool) -> Drafts:
        """Predict the wanted positions. The output layer, the costliest part, runs only there."""
        ensemble = self.ensemble
        places = ensemble.send(wanted.flatten().nonzero().squeeze(1))
        features = [each.flatten(0, 1)[places] for each in self._features(drafts, copies)]
        best = ensemble.best(features, ParallelDecoder.word_logits)
        scores, tokens = ensemble.fetch(*best)
        return Drafts(
            drafts.tokens.masked_scatter(wanted, tokens),
            drafts.scores.masked_scatter(wanted, scores),
            drafts.sentences,
        )


class MaskPredict(RefineAll):
    """Mask-Predict fills the masks, and then masks a shrinking share of the least likely words."""

    def step(self, drafts: Drafts, iteration: int) -> list[Drafts]:
        settings = self.settings
        filled = self._fill(drafts, drafts.tokens == settings.unk, copies=True)
        share = 1 - (iteration + 1) / settings.iterations
        if share == 0:
            return [filled]
        doubted = _skeptical_unmasking(filled.scores, filled.tokens != settings.pad, share)
        tokens = filled.tokens.masked_fill(doubted, settings.unk)
        return [filled, Drafts(tokens, filled.scores.masked_fill(doubted, 0), drafts.sentences)]

    def outputs(self, stages: list[Drafts]) -> Drafts:
        """Return the filled drafts. One that stops early keeps its masks in fairseq."""
        return stages[0]


class Viterbi(RefineAll):
    """Finds a CRF's best path. An ensemble is one CRF with the mean of its members' scores."""

    def step(self, drafts: Drafts, iteration: int) -> list[Drafts]:
        ensemble = self.ensemble
        is_real = drafts.tokens != self.settings.pad
        members = zip(ensemble.members, self._features(drafts, True), ensemble.weights, strict=True)
        emissions = sum(
            member.decoder.output_layer(features) * weight for member, features, weight in members
        )
        scores, tokens = ensemble.fetch(
            *self._mean_crf().forward_decoder(emissions, ensemble.send(is_real))
        )
        tokens = torch.where(is_real, tokens, drafts.tokens)
        return [Drafts(tokens, torch.where(is_real, scores.float(), 0), drafts.sentences)]

    def _mean_crf(self) -> Any:
        # A transition is a dot product, so the members' factors side by side give their sum.
        layers = [member.model.crf_layer for member in self.ensemble.members]
        if len(layers) == 1:
            return layers[0]
        weighted = zip(layers, self.ensemble.weights, strict=True)
        first = torch.cat([layer.E1.weight * weight for layer, weight in weighted], 1)
        second = torch.cat([layer.E2.weight for layer in layers], 1)
        mean = copy.copy(layers[0])
        mean._modules = {
            "E1": nn.Embedding.from_pretrained(first),
            "E2": nn.Embedding.from_pretrained(second),
        }
        mean.rank = first.size(1)
        return mean
