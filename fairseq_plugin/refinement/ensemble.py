"""Mixes the predictions of non-autoregressive models, and copies tensors to and from them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fairseq_plugin.kernels.mixing import mix_log_probs
from fairseq_plugin.refinement.decoder import ParallelDecoder

# Logits are made for this many positions at a time, so that on a CPU they stay in its cache.
POSITIONS_AT_ONCE = {"cpu": 256, "cuda": 8192}

Head = Callable[[ParallelDecoder, Tensor], Tensor]  # from `[N, D]` features to logits


class ParallelEnsemble:
    def __init__(
        self, members: Sequence[ParallelDecoder], weights: Sequence[float], sums_probabilities: bool
    ):
        self.members = members
        self.weights = weights
        self.sums_probabilities = sums_probabilities
        self.device = members[0].states.device

    def send(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, non_blocking=True)

    def fetch(self, *tensors: Tensor) -> list[Tensor]:
        """Copy tensors to the host. Refinement waits for the device nowhere else."""
        on_gpu = self.device.type == "cuda"
        copies = [tensor.to("cpu", non_blocking=on_gpu) for tensor in tensors]
        if on_gpu:
            torch.cuda.current_stream(self.device).synchronize()
        return copies

    def mix(self, logits: Sequence[Tensor]) -> Tensor:
        """Return the ensemble's fp32 log-probabilities. This may overwrite the logits."""
        members = [torch.log_softmax(each, -1, out=each) for each in map(Tensor.float, logits)]
        if len(members) == 1:
            return members[0]
        return mix_log_probs(members, self.weights, self.sums_probabilities)

    def best(
        self, features: Sequence[Tensor], head: Head, penalty: tuple[int, float] = (0, 0)
    ) -> tuple[Tensor, Tensor]:
        """Return each position's best log-probability and its class.

        `penalty` is a class and an amount to subtract from its log-probability first.
        """
        size = POSITIONS_AT_ONCE.get(self.device.type, POSITIONS_AT_ONCE["cuda"])

        # As locals of a function, each chunk's logits are freed before the next one's are made.
        def best_of(*chunks: Tensor) -> tuple[Tensor, Tensor]:
            log_probs = self.mix(list(map(head, self.members, chunks)))
            if penalty[1] > 0:
                log_probs[:, penalty[0]] -= penalty[1]
            classes = _argmax(log_probs)
            return log_probs.gather(1, classes.unsqueeze(1)).squeeze(1), classes

        scores, classes = zip(*map(best_of, *(each.split(size) for each in features)), strict=True)
        return torch.cat(scores), torch.cat(classes)


def _argmax(rows: Tensor) -> Tensor:
    # numpy's is vectorised, and several times faster than torch's on a CPU.
    return torch.from_numpy(rows.numpy().argmax(1)) if rows.is_cpu else rows.argmax(1)
