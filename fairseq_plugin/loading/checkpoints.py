"""Loads checkpoints, and turns each way in which that fails into one line."""

import ast
import contextlib
import glob
import os
import re
import traceback
import zipfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from fairseq import checkpoint_utils, utils
from fairseq.dataclass.configs import CheckpointConfig
from fairseq.file_io import PathManager

from fairseq_plugin.compat import nllb_task, unknown_choices
from fairseq_plugin.errors import UsageError, as_usage_error
from fairseq_plugin.loading.quick_load import quick_load

# torch does not verify the checksums that it writes. Past this size, doing so would take seconds.
LARGEST_VERIFIED = 2**31
# Copies of an encoder layer's weights that fairseq keeps for a kernel which no longer works.
STALE_COPIES = ("in_proj_weight", "out_proj_weight", "fc1_weight", "fc2_weight")
EMBEDDING_MISMATCH = re.compile(
    r"size mismatch for (\S*)embed_tokens\.weight:.*?Size\(\[(\d+), (\d+).*?Size\(\[(\d+), \3\]"
)
# The checkpoints of a published ensemble, as in `model1.pt` or `wmt18.model1.pt`.
MEMBER = re.compile(r"(.*model)\d+\.pt")

State = dict[str, Any]  # a checkpoint as fairseq reads it
Mend = Callable[[State, str], None]  # changes the state of a path, before its model is built

_previewed: dict[tuple[Any, ...], State] = {}  # at most one, kept until its model is built


class Preview(NamedTuple):
    """What a checkpoint says of itself."""

    path: str
    cfg: Any
    shapes: dict[str, tuple[int, ...]]  # of its weights, by name
    has_dictionary: bool  # whether it stores its own, as most speech models do


def files_of(paths: str) -> list[str]:
    """Return the checkpoints that `--path` names. A folder stands for those that it holds."""
    parts = utils.split_paths(paths)
    return [file for part in parts for file in (_inside(part) if os.path.isdir(part) else [part])]


def peek(cfg: Any) -> Preview:
    """Read the first checkpoint of `--path`, and keep it for `load_models`."""
    path, overrides = files_of(cfg.common_eval.path)[0], model_overrides(cfg)
    with _explaining(path):
        file = _first_file(path, cfg.checkpoint)
        state = _read(file, overrides)
        _previewed[_identity(file, overrides)] = state
        shapes = {name: tuple(getattr(each, "shape", ())) for name, each in state["model"].items()}
    has_dictionary = "adapter" in state or "target_dictionary" in (state.get("task_state") or {})
    return Preview(path, state["cfg"], shapes, has_dictionary)


def forget_preview() -> None:
    _previewed.clear()


def model_overrides(cfg: Any) -> dict[str, Any]:
    text = cfg.common_eval.model_overrides
    with as_usage_error(f"--model-overrides {text} is not a Python dictionary"):
        return dict(ast.literal_eval(text))


def load_models(
    cfg: Any, task: Any, overrides: dict[str, Any], quickly: bool = False, mend: Mend | None = None
) -> tuple[list[Any], Any]:
    """Return the models of `--path`, and the last one's training config."""
    models = []
    for path in utils.split_paths(cfg.common_eval.path):
        model, saved_cfg = _load(path, cfg.checkpoint, overrides, task, quickly, mend)
        model.training_task = saved_cfg.task
        models.append(model)
    return models, saved_cfg


def language_model(path: str, task: Any, overrides: dict[str, Any]) -> Any:
    """Keep `--lm-path` on the task until its file changes, since the hub asks on every call."""
    loaded = vars(task).setdefault("_language_models", {})
    status = os.stat(path) if os.path.exists(path) else None
    version = status and (status.st_size, status.st_mtime_ns, status.st_ino)
    # A file that has since been deleted, as temporary ones are, leaves its model in use.
    if path not in loaded or version not in (None, loaded[path][0]):
        loaded[path] = version, _load_language_model(path, task, overrides)
    return loaded[path][1]


def _inside(folder: str) -> list[str]:
    names = sorted(glob.glob("*.pt", root_dir=folder))
    if not names:
        raise UsageError(f"there is no checkpoint in {folder}: no file's name ends in .pt")
    if "checkpoint_best.pt" in names and all(name.startswith("checkpoint") for name in names):
        names = ["checkpoint_best.pt"]
    stems = {member and member[1] for member in map(MEMBER.fullmatch, names)}
    if len(names) > 1 and (len(stems) > 1 or None in stems):
        raise UsageError(
            f"{folder} holds several checkpoints ({', '.join(names)}): "
            "name one as --path, or give it a folder of its own"
        )
    return [os.path.join(folder, name) for name in names]


def _load_language_model(path: str, task: Any, overrides: dict[str, Any]) -> Any:
    data = (task.cfg or task.args).data  # tasks without a dataclass keep theirs as `args`
    if not os.path.exists(os.path.join(utils.split_paths(data)[0], "dict.txt")):
        raise UsageError(f"--lm-path needs the language model's dictionary as dict.txt in {data}")
    model, _ = _load(path, CheckpointConfig(), {**overrides, "data": data})
    if hasattr(model, "encoder"):
        raise UsageError(f"--lm-path {path} is not a language model: it has an encoder")
    if model.decoder.dictionary.symbols != task.target_dictionary.symbols:
        raise UsageError(f"--lm-path: dict.txt in {data} differs from the target dictionary")
    return model


def _load(
    path: str,
    files: CheckpointConfig,
    overrides: dict[str, Any],
    task: Any = None,
    quickly: bool = False,
    mend: Mend | None = None,
) -> tuple[Any, Any]:
    shards = files.checkpoint_shard_count
    with ThreadPoolExecutor(1) as pool, _explaining(path), quick_load(quickly and shards == 1):
        verified = pool.submit(_verify, path)
        state = _read(_first_file(path, files), overrides)
        if mend:
            mend(state, path)
        (model,), saved_cfg = checkpoint_utils.load_model_ensemble(
            [path], overrides, task, shards == 1, files.checkpoint_suffix, shards, state
        )
        # Both are freed before the weights of an fp16 checkpoint are widened.
        del state
        _free_stale_copies(model)
    verified.result()
    return model, saved_cfg


def _first_file(path: str, files: CheckpointConfig) -> str:
    if not path:
        raise UsageError("a checkpoint's name is empty: look for a stray colon in --path")
    file = checkpoint_utils.get_maybe_sharded_checkpoint_filename(
        path, files.checkpoint_suffix, 0, files.checkpoint_shard_count
    )
    if PathManager.exists(file):
        return file
    if PathManager.exists(f"{path.removesuffix('.pt')}-shared.pt"):  # beside one for each expert
        raise nllb_task.refusal_of_experts(path)
    raise UsageError(f"there is no checkpoint at {file}")


def _read(file: str, overrides: dict[str, Any]) -> State:
    state = _previewed.pop(_identity(file, overrides), None)
    forget_preview()
    if state is None:
        state = checkpoint_utils.load_checkpoint_to_cpu(file, overrides or None)
        if state.get("cfg") is None:
            raise UsageError(f"{file} stores no config, so it is not a whole fairseq checkpoint")
        unknown_choices.refuse(file, "architecture", unknown_choices.architecture(state["cfg"]))
        state["args"] = None  # or fairseq would convert an old checkpoint's to `cfg` once more
    return state


def _identity(file: str, overrides: dict[str, Any]) -> tuple[Any, ...]:
    changed = os.stat(file).st_mtime_ns if os.path.exists(file) else None
    return os.path.abspath(file), changed, repr(overrides)


@contextlib.contextmanager
def _explaining(path: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    # Unpickling a damaged file can raise nearly anything.
    except Exception as error:
        raise UsageError(_explain(path, error)) from error


def _explain(path: str, error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"cannot read {error.filename}: {error.strerror}"
    if str(error).startswith("Model file not found"):
        return f"there is no checkpoint at {str(error).partition(': ')[2]}"
    functions = {frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)}
    is_unread = "load_checkpoint_to_cpu" in functions
    is_unread &= functions.isdisjoint(("convert_namespace_to_omegaconf", "overwrite_args_by_name"))
    if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
        return f"there is not enough memory to load {path}"
    if is_unread and not isinstance(error, ImportError):
        return f"{path} is damaged, or is not a fairseq checkpoint"
    if mismatch := EMBEDDING_MISMATCH.search(str(error)):
        part, trained, _, given = mismatch.groups()
        side = "source" if part.startswith("encoder") else "target"
        return (
            f"{path} was trained with a {side} dictionary of {trained} symbols, "
            f"but the data folder's has {given}"
        )
    if "joined dictionary" in str(error):
        return f"{path} was trained with one joined dictionary, but the data folder's two differ"
    return f"cannot load {path}: {error!r:.300}"


def _verify(path: str) -> None:
    if not zipfile.is_zipfile(path) or os.path.getsize(path) > LARGEST_VERIFIED:
        return
    with zipfile.ZipFile(path) as archive:
        failed = archive.testzip()
        if failed and archive.getinfo(failed).CRC:  # torch can be told to write none
            raise UsageError(f"{path} is damaged: {failed} fails its checksum")


def _free_stale_copies(model: Any) -> None:
    for layer in model.modules():
        if not getattr(layer, "can_use_fastpath", True):
            for name, copy in layer.named_parameters(recurse=False):
                if name in STALE_COPIES:
                    copy.data = copy.new_empty(0)
