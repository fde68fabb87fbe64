"""A restricted vocabulary. Only scorers see it: the search keeps the dictionary's own numbers."""

import numpy as np
import torch
from torch import Tensor

from fairseq_plugin.kernels import Kernels
from fairseq_plugin.kernels.transfers import upload
from fairseq_plugin.search.capacity import Admission, Capacity, shortlisted
from fairseq_plugin.search.scores import padded_size
from fairseq_plugin.search.state import Beam


class Shortlist:
    """A model scores the tokens of all the running sentences, and each keeps only its own."""

    def __init__(self, capacity: Capacity, vocabulary: int, pad: int, dtype: torch.dtype):
        self.pad = pad
        device, width = capacity.device, capacity.shortlist_width
        self.tokens = torch.full((width,), pad, device=device)
        self.masks = torch.zeros(capacity.slots, 1, width, dtype=dtype, device=device)
        shape = (capacity.logit_rows, padded_size(vocabulary))
        self.logits = torch.full(shape, -torch.inf, dtype=dtype, device=device)

    def admit(self, admission: Admission) -> None:
        """Rebuild the list of all running sentences' tokens, and each sentence's mask over it."""
        listed, device = shortlisted(admission.running.values()), self.tokens.device
        columns = np.zeros(self.logits.size(1), dtype=np.int64)
        columns[listed] = np.arange(len(listed))
        masks = np.full(self.masks.shape, -np.inf, dtype=np.float32)
        for slot, request in admission.running.items():
            masks[slot, 0, columns[request.shortlist]] = 0
        self.masks.copy_(upload(masks, device))
        self.logits.index_fill_(1, self.tokens, -torch.inf)
        self.tokens.fill_(self.pad)[: len(listed)] = upload(listed, device)

    def spread(self, logits: Tensor, beam: Beam, kernels: Kernels) -> tuple[Tensor, Tensor]:
        """Spread `[B * K, tokens]` logits over `[B * K, V]`, and return their normaliser too."""
        logits.view(*beam.tokens.shape, -1).add_(self.masks[beam.slots])
        normaliser, _ = kernels.normalise(logits)
        spread = self.logits[: len(logits)].scatter_(1, self.tokens.expand_as(logits), logits)
        return spread, normaliser
