"""A checkpoint may name an architecture or a task that is not registered, as mBART-50's does."""

import functools
from typing import Any

from fairseq import checkpoint_utils, models, tasks

from fairseq_plugin.errors import UsageError

# These are Meta's internal names for architectures that fairseq has.
PUBLIC_NAMES = {"denoising_large": "mbart_large"}


def apply() -> bool:
    upgrade = checkpoint_utils._upgrade_state_dict

    @functools.wraps(upgrade)
    def rename_and_upgrade(state: dict[str, Any]) -> dict[str, Any]:
        args = state.get("args")
        for settings in (args, getattr(state.get("cfg"), "model", None)):
            for key in ("arch", "_name"):
                name = getattr(settings, key, None)
                if name in PUBLIC_NAMES and name not in models.ARCH_MODEL_REGISTRY:
                    setattr(settings, key, PUBLIC_NAMES[name])
        try:
            return upgrade(state)
        except Exception:
            # To convert an old checkpoint's flags, fairseq looks both of these up.
            refuse("the checkpoint", "architecture", getattr(args, "arch", None))
            refuse("the checkpoint", "task", getattr(args, "task", None))
            raise

    checkpoint_utils._upgrade_state_dict = rename_and_upgrade
    return True


def architecture(cfg: Any) -> str | None:
    """Return the architecture that a checkpoint's config names."""
    model = getattr(cfg, "model", None)
    return getattr(model, "_name", None) or getattr(model, "arch", None)


def refuse(subject: str, kind: str, name: str | None) -> None:
    """Raise an error if no task or architecture of this name is registered."""
    architectures = {*models.ARCH_MODEL_REGISTRY, *models.MODEL_DATACLASS_REGISTRY}
    if name and name not in (tasks.TASK_REGISTRY if kind == "task" else architectures):
        raise UsageError(
            f"{subject} has the {kind} {name}, which is not registered: "
            "pass the folder of the code that defines it as --user-dir"
        )
