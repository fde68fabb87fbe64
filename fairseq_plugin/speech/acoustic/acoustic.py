"""Says what an acoustic model takes and gives, and runs any such model by its own `forward`."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from fairseq.models import FairseqEncoderModel
from fairseq.models.wav2vec import ConvFeatureExtractionModel, Wav2VecCtc
from torch import Tensor, nn

from fairseq_plugin.engine import samples
from fairseq_plugin.errors import UsageError
from fairseq_plugin.kernels import in_pytorch

Forward = Callable[[Sequence[Tensor]], list[Tensor]]

PROBE = 240  # input frames: a multiple of every usual subsampling factor


class Geometry(NamedTuple):
    """Output frame t starts at input `t * stride`, and n frames need `n * stride + overhang`."""

    stride: int
    overhang: int

    def frames(self, length: int) -> int:
        return max(1, (length - self.overhang) // self.stride)


def unsupported_reason(model: Any) -> str | None:
    """Say why the model has no frame scores, or return None if it has them."""
    name, encoder = type(model).__name__, encoder_of(model)
    if getattr(encoder, "ctc_proj", None) is not None:
        return None
    if any(hasattr(part, "embed_tokens") for part in encoder.modules()):
        return f"a {name} reads text, so it has no frame scores"
    if hasattr(model, "decoder"):
        return f"this {name} has a decoder and no CTC head, so it has no frame scores"
    if hasattr(model, "w2v_encoder") or isinstance(model, FairseqEncoderModel):
        return None
    if hasattr(model, "feature_extractor"):
        return f"a {name} is only pretrained: it has no frame scores until it is fine-tuned"
    return f"a {name} is not an acoustic model, so it has no frame scores"


def encoder_of(model: Any) -> Any:
    if hasattr(model, "w2v_encoder"):
        return model.w2v_encoder
    is_whole = hasattr(model, "feature_extractor") or not hasattr(model, "encoder")
    return model if is_whole else model.encoder


def takes_waveform(model: Any) -> bool:
    return _takes_source(model) or waveform_geometry(model) is not None


def wants_normalised_audio(model: Any) -> bool:
    trained = getattr(model, "training_task", None)
    return takes_waveform(model) and bool(getattr(trained, "normalize", False))


def waveform_geometry(model: Any) -> Geometry | None:
    """Return the geometry of wav2vec's convolutions, if the model has them."""
    for part in model.modules():
        if isinstance(part, ConvFeatureExtractionModel):
            stride, field = 1, 1
            for layer in part.modules():
                if isinstance(layer, nn.Conv1d):
                    field += (layer.kernel_size[0] - 1) * stride
                    stride *= layer.stride[0]
            return Geometry(stride, field - stride)
    return None


class FrameRate(NamedTuple):
    inputs_a_frame: float
    steady: Geometry | None  # None if the frames are not a whole number of inputs apart

    @classmethod
    def of(cls, model: Any, run: Forward, example: Tensor) -> "FrameRate":
        """Read it off wav2vec's convolutions, or else measure it on two inputs like `example`."""
        if known := waveform_geometry(model):
            return cls(known.stride, known)
        size = PROBE * (160 if example.dim() == 1 else 1)
        probes = (example.new_zeros(length, *example.shape[1:]) for length in (size, 2 * size))
        short, long = (len(run([probe])[0]) for probe in probes)
        if long <= short or size % (long - short):
            return cls(2 * size / max(long, 1), None)
        stride = size // (long - short)
        return cls(stride, Geometry(stride, max(0, size - short * stride)))

    @property
    def geometry(self) -> Geometry:
        if self.steady is None:
            raise UsageError("chunks and --label-delay need a model with a steady frame rate")
        return self.steady


def net_input(model: Any, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
    """Pad the inputs into a batch, under the names that the model's encoder has for it."""
    values = nn.utils.rnn.pad_sequence(list(inputs), batch_first=True)
    lengths = torch.tensor([len(each) for each in inputs], device=values.device)
    if not _takes_source(model):
        return {"src_tokens": values, "src_lengths": lengths}
    positions = torch.arange(values.size(1), device=values.device)
    return {"source": values, "padding_mask": positions >= lengths[:, None]}


def unpadded(net_input: samples.NetInput) -> list[Tensor]:
    rows = zip(samples.source(net_input), samples.source_lengths(net_input, pad=0), strict=True)
    return [values[:length] for values, length in rows]


def forward(model: Any, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Return raw scores. Only inputs of one length share a call, since padding would leak in."""
    rows_of: dict[int, list[int]] = {}
    for row, each in enumerate(inputs):
        rows_of.setdefault(len(each), []).append(row)
    scores: dict[int, Tensor] = {}
    for rows in rows_of.values():
        scores.update(zip(rows, _forward(model, [inputs[row] for row in rows]), strict=True))
    return [scores[row] for row in range(len(inputs))]


def _forward(model: Any, inputs: list[Tensor]) -> Tensor:
    head = getattr(encoder_of(model), "ctc_proj", None)
    with in_pytorch.without_cudnn_attention():
        output = (model if head is None else model.encoder)(**net_input(model, inputs))
    if torch.is_tensor(output):
        return output if head is None else head(output)  # a bare tensor is batch first
    output = output if isinstance(output, dict) else output._asdict()
    scores, padding = map(unlisted, map(output.get, ("encoder_out", "encoder_padding_mask")))
    if isinstance(model, Wav2VecCtc):
        scores = model.get_logits(output)  # with its blank weight
    elif head is not None:
        scores = head(scores)
    # The rows are equally long, so it does not matter which way round the mask is.
    frames = len(scores) - (0 if padding is None else int(padding.sum()) // len(inputs))
    return scores[:frames].transpose(0, 1)


def unlisted(value: Any) -> Any:
    """Unwrap an output that an encoder has put in a list. An empty list gives None."""
    return next(iter(value), None) if isinstance(value, list) else value


def _takes_source(model: Any) -> bool:
    return "source" in inspect.signature(encoder_of(model).forward).parameters


def retain_dropout(model: Any, owners: Sequence[str] | None) -> None:
    """Turn dropout on. fairseq's flag reaches only its own class, and wav2vec uses torch's."""
    for owner in model.modules():
        if owners is None or type(owner).__name__ in owners:
            for part in owner.children():
                if isinstance(part, nn.Dropout):
                    part.train()
