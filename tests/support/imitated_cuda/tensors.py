"""The torch mode that makes tensors behave as if they were on a device."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device

from imitated_cuda import transfers
from imitated_cuda.graphs import LaunchCounter, Recorder, launch
from imitated_cuda.machine import Machine, machine
from imitated_cuda.memory import index_of, is_pinned, pin, place, poison, storage_of, tensors_in

CPU = torch.device("cpu")
UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty"}
FROM_HOST_DATA = {"tensor", "new_tensor", "as_tensor", "asarray"}
# These hand values to Python, or have a result whose shape depends on values.
BLOCKING = {
    *("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__contains__"),
    *("__repr__", "__format__", "is_nonzero", "equal", "allclose", "nonzero", "argwhere"),
    *("masked_select", "unique", "unique_consecutive", "bincount"),
}
# These take a tensor on the host beside one on a device, and leave their later results there.
TAKE_HOST_LENGTHS = {"_pack_padded_sequence", "_pad_packed_sequence"}
MAY_MIX = {*TAKE_HOST_LENGTHS, "lstm", "gru", "ctc_loss", "tensor_split"}
PLACE_DOES_NOT_MATTER = {
    *("__set__", "_has_compatible_shallow_copy_type", "is_set_to", "backward", "device"),
    *("size", "dim", "numel", "stride", "untyped_storage", "data_ptr", "__len__"),
    *("expand_as", "view_as", "__reduce_ex__"),
}


class DeviceMode(TorchFunctionMode):
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        # A thread may outlive the imitation.
        if Machine.active is None or name in PLACE_DOES_NOT_MATTER:
            return function(*args, **kwargs)
        return SPECIAL.get(name, _operate)(name, function, args, kwargs)


def _operate(name: str, function: Any, args: Any, kwargs: Any) -> Any:
    given = tensors_in((args, kwargs))
    # fairseq passes torch's attention an empty tensor on the host for a weight that it lacks.
    placed = [t for t in given if t.numel() or name != "multi_head_attention_forward"]
    source = common_index(name, placed)
    wanted = kwargs.get("device")
    if wanted is None and function in _device._device_constructors():
        wanted = _device.CURRENT_DEVICE  # that of `with torch.device(...)`
    index = source if wanted is None else _index_or_host(wanted)
    if index is None:
        pins = kwargs.pop("pin_memory", False)
        result = function(*args, **kwargs)
        return pin(result) if pins else result
    if wanted is not None:
        kwargs["device"] = CPU
    if name in FROM_HOST_DATA and not any(each is args[-1] for each in given if source == index):
        return transfers.moved(function(*args, **kwargs), index, non_blocking=False)
    if _blocks(name, args, kwargs):
        machine().wait_for_stream(name, machine().queue(index))
    if name == "topk":
        return launch(name, index, topk_with_last_ties_first, args, kwargs)
    return _run(name, function, args, kwargs, index)


def _run(name: str, function: Any, args: Any, kwargs: Any, index: int) -> Any:
    capture = machine().queue(index).capture
    watcher = contextlib.nullcontext() if machine().launches is None else LaunchCounter()
    with Recorder(capture) if capture else watcher:
        result = function(*args, **kwargs)
    fresh = [each for each in tensors_in(result) if index_of(each) is None]
    given = {id(storage_of(each)) for each in tensors_in((args, kwargs))} if fresh else ()
    for tensor in fresh[:1] if name in TAKE_HOST_LENGTHS else fresh:
        if id(storage_of(tensor)) in given:
            raise RuntimeError(f"{name} cannot write a result from cuda:{index} to the CPU")
        place(tensor, machine().memories[index])
        if name in UNINITIALISED:
            poison(tensor)
    return result


def common_index(name: str, tensors: list[Tensor]) -> int | None:
    """The device that the tensors share. A tensor of no dimensions may be on the host."""
    indices = [index_of(each) for each in tensors]
    devices = {each for each in indices if each is not None}
    if not devices:
        return None
    has_host = any(i is None and each.dim() for i, each in zip(indices, tensors, strict=True))
    if len(devices) > 1 or (has_host and name not in MAY_MIX):
        places = sorted({"cpu" if each is None else f"cuda:{each}" for each in indices})
        raise RuntimeError(f"Expected all tensors to be on the same device: {name} got {places}")
    return devices.pop()


def _index_or_host(device: Any) -> int | None:
    is_cuda = isinstance(device, int) or torch.device(device).type == "cuda"
    return machine().index(device) if is_cuda else None


def _blocks(name: str, args: Any, kwargs: Any) -> bool:
    if name == "repeat_interleave":
        counts = args[1] if len(args) > 1 else kwargs.get("repeats", args[0])
        return isinstance(counts, Tensor) and kwargs.get("output_size") is None
    return name in BLOCKING or (name == "where" and len(args) + len(kwargs) == 1)


def topk_with_last_ties_first(
    values: Tensor, k: int, dim: int = -1, *args: Any, out: Any = None, **kwargs: Any
) -> Any:
    """A GPU promises no order for ties, so nothing may count on the CPU's."""
    best, places = values.flip(dim).topk(k, dim, *args, **kwargs)
    places = values.size(dim) - 1 - places
    if out is not None:
        best, places = out[0].copy_(best), out[1].copy_(places)
    return torch.return_types.topk((best, places))


def _attribute(name: str, function: Any, args: Any, kwargs: Any) -> Any:
    attribute = getattr(function.__self__, "__name__", "")
    value = function(*args)
    index = index_of(args[0]) if attribute in ("device", "is_cuda", "is_cpu", "grad") else None
    if index is None or value is None:
        return value
    if attribute == "grad":  # autograd works out of this mode's sight
        return place(value, machine().memories[index])
    return torch.device("cuda", index) if attribute == "device" else attribute == "is_cuda"


def _index(name: str, function: Any, args: Any, kwargs: Any) -> Any:
    tensor, key, *values = args
    index, keys = index_of(tensor), tensors_in(key)
    value = values[0] if values and isinstance(values[0], Tensor) else None
    if any(index_of(each) not in (None, index) and each.dim() for each in keys):
        raise RuntimeError(
            "indices should be either on cpu or on the same device as the indexed tensor"
        )
    parts = key if isinstance(key, tuple) else (key,)
    has_list = any(hasattr(each, "__len__") and not isinstance(each, Tensor) for each in parts)
    is_advanced = has_list or any(each.dim() for each in keys)
    if value is not None and index_of(value) != index and value.dim():
        if is_advanced:
            raise RuntimeError("Expected all tensors to be on the same device: index_put_")
        function(*args)
        return transfers.copied(tensor[key], value, non_blocking=False)
    if index is None:
        return function(*args)
    masks = [each for each in keys if each.dtype == torch.bool]
    puts_host_number = is_advanced and bool(values) and (value is None or index_of(value) is None)
    fills_mask = puts_host_number and len(masks) == len(keys) == 1
    # The host uploads its own indices and numbers, and reads a lone index or a mask's count.
    uploads = has_list or any(index_of(each) is None and each.dim() for each in keys)
    reads = masks or any(index_of(each) is not None and not each.dim() for each in keys)
    if uploads or ((reads or puts_host_number) and not fills_mask):
        machine().wait_for_stream("this kind of indexing", machine().queue(index))
    return _run(name, function, args, kwargs, index)


def _move(name: str, function: Any, args: Any, kwargs: Any) -> Tensor:
    tensor, *rest = args
    source = index = index_of(tensor)
    dtype, device = kwargs.get("dtype"), kwargs.get("device")
    flags = [each for each in rest if isinstance(each, bool)]
    for each in (*rest, kwargs.get("other")):
        if isinstance(each, Tensor):
            index, dtype = index_of(each), each.dtype
            device = each.device if index is None else index
        elif isinstance(each, torch.dtype):
            dtype = each
        elif isinstance(each, str | int | torch.device) and not isinstance(each, bool):
            device = each
    if device is None and name in ("cuda", "cpu"):
        device = name
    if device is not None:
        index = _index_or_host(device)
    if source is None and index is None:
        return function(*args, **kwargs)
    conversion = {"dtype": dtype or tensor.dtype}
    conversion["memory_format"] = kwargs.get("memory_format", torch.preserve_format)
    if index is not None and index == source:
        conversion["copy"] = kwargs.get("copy", any(flags[1:]))
        return _run(name, Tensor.to, (tensor,), conversion, index)
    if index is None:
        conversion["device"] = device
    return transfers.moved(tensor, index, kwargs.get("non_blocking", any(flags[:1])), **conversion)


def _copy(name: str, function: Any, args: Any, kwargs: Any) -> Tensor:
    target, source, *flags = args
    if index_of(target) == index_of(source):
        return _operate(name, function, args, kwargs)
    function(target, source)
    transfers.copied(target, source, kwargs.get("non_blocking", any(flags)))
    return target


def _deepcopy(name: str, function: Any, args: Any, kwargs: Any) -> Tensor:
    index, result = index_of(args[0]), function(*args, **kwargs)
    return result if index is None else place(result, machine().memories[index])


def _parse_to(name: str, function: Any, args: Any, kwargs: Any) -> Any:
    """This is how `Module.to` reads its arguments."""
    if args and isinstance(args[0], Tensor) and (index := index_of(args[0])) is not None:
        args = (torch.device("cuda", index), args[0].dtype, *args[1:])
    elif args and isinstance(args[0], int):
        args = (torch.device("cuda", args[0]), *args[1:])
    return function(*args, **kwargs)


def _on_the_host_only(name: str, function: Any, args: Any, kwargs: Any) -> Any:
    if (index := index_of(args[0])) is not None:
        raise TypeError(f"{name}() cannot take a cuda:{index} tensor. Use Tensor.cpu() first.")
    if name == "pin_memory":
        return args[0] if is_pinned(args[0]) else pin(args[0].clone())
    return function(*args, **kwargs)


SPECIAL: dict[str, Any] = {
    "__get__": _attribute,
    "copy_": _copy,
    "__deepcopy__": _deepcopy,
    "_parse_to": _parse_to,
    "is_pinned": lambda name, function, args, kwargs: is_pinned(args[0]),
    "record_stream": lambda *_: None,
    **dict.fromkeys(["__getitem__", "__setitem__"], _index),
    **dict.fromkeys(["to", "cuda", "cpu", "type_as"], _move),
    **dict.fromkeys(["numpy", "__array__", "pin_memory"], _on_the_host_only),
}
