"""Logits processors that leave each hypothesis a set of allowed tokens, and ban all the others."""

import numpy as np
import torch
from torch import Tensor

from fairseq_plugin.kernels.transfers import upload
from fairseq_plugin.search.capacity import Admission, Capacity
from fairseq_plugin.search.output_trie import OutputTrie
from fairseq_plugin.search.processors import LogitsProcessor
from fairseq_plugin.search.request import AllowedTokens
from fairseq_plugin.search.scores import Scores
from fairseq_plugin.search.state import Beam, Extent, Inherited
from fairseq_plugin.search.trellis import Trellis


class FollowTrie(LogitsProcessor):
    """Allows the tokens that lead to an allowed output within the sentence's length limit.

    A hypothesis's state is its node of the trie, which stays put until the prefix has been forced.
    """

    def __init__(self, capacity: Capacity, trie: OutputTrie, pad: int):
        self.trie = trie
        self.pad = pad
        self.keys = upload(trie.keys, capacity.device)
        self.tokens_left = upload(trie.tokens_left[1:], capacity.device)  # after each edge
        self.nodes = Inherited(capacity, 1, torch.long)
        self.limits, self.prefix_lengths = self.keys.new_zeros(2, capacity.slots).unbind()
        self.longest_prefix = 0

    def admit(self, admission: Admission) -> None:
        requests = admission.requests
        self.nodes.start(admission, [[each.trie_node] for each in requests])
        admission.put(self.limits, [each.limit for each in requests])
        admission.put(self.prefix_lengths, [len(each.prefix) for each in requests])
        self.longest_prefix = max(len(each.prefix) for each in admission.running.values())

    def apply(self, scores: Scores, beam: Beam, trellis: Trellis, extent: Extent) -> None:
        vocabulary, branches = self.trie.vocabulary, self.trie.most_branches
        first_keys = self._advance(beam) * vocabulary
        least_depth = min(max(0, extent.first_step - self.longest_prefix), len(branches) - 1)
        offsets = torch.arange(branches[least_depth], device=first_keys.device)
        # [B, K, N] edges from each node's first on. Some of them belong to later nodes.
        edges = (torch.searchsorted(self.keys, first_keys) + offsets).clamp_(max=len(self.keys) - 1)
        tokens = self.keys[edges].sub_(first_keys)
        steps_left = (self.limits[beam.slots] - beam.steps).view(-1, 1, 1)
        tokens.masked_fill_(
            (tokens >= vocabulary) | (self.tokens_left[edges] > steps_left), self.pad
        )
        kept = scores.logits.gather(2, tokens)  # pad is banned already
        scores.logits.fill_(-torch.inf).scatter_(2, tokens, kept)

    def _advance(self, beam: Beam) -> Tensor:
        """Return the `[B, K, 1]` nodes after the latest tokens. Off the trie is a dead end."""
        nodes = self.nodes.of(beam, beam.parents)
        keys = torch.add(beam.tokens.unsqueeze(2), nodes, alpha=self.trie.vocabulary)
        edges = torch.searchsorted(self.keys, keys)
        children = (edges + 1).masked_fill_(self.keys[edges] != keys, len(self.keys))
        is_free = (beam.steps > self.prefix_lengths[beam.slots]).view(-1, 1, 1)
        nodes = torch.where(is_free, children, nodes)
        self.nodes.store(beam, nodes)
        return nodes


class AskForAllowedTokens(LogitsProcessor):
    """Calls each request's `prefix_allowed_tokens_fn` for each of its live hypotheses.

    The function runs on the host, so this is the one processor that cannot be part of a graph.
    """

    def __init__(self, vocabulary: int):
        self.vocabulary = vocabulary
        self.functions: dict[int, AllowedTokens | None] = {}  # by slot

    def admit(self, admission: Admission) -> None:
        self.functions = {slot: each.allowed_tokens for slot, each in admission.running.items()}

    def apply(self, scores: Scores, beam: Beam, trellis: Trellis, extent: Extent) -> None:
        histories = trellis.history(beam, extent.last_step + 1)
        slots, steps = beam.slots.tolist(), beam.steps.tolist()
        is_banned = np.ones(scores.logits.shape, dtype=bool)
        for place, row in (beam.scores > -torch.inf).nonzero().tolist():
            function = self.functions[slots[place]]
            assert function is not None
            allowed = function(histories[place, row, : steps[place] + 1])
            index = allowed.cpu().numpy() if isinstance(allowed, Tensor) else allowed
            is_banned[place, row, : self.vocabulary][index] = False
        scores.logits.masked_fill_(upload(is_banned, scores.logits.device), -torch.inf)
