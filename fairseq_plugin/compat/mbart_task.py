"""The mBART task reads `self.args`, which its base class has renamed to `cfg`."""

from functools import cached_property

from fairseq.tasks.translation_from_pretrained_bart import TranslationFromPretrainedBARTTask as Task


def apply() -> bool:
    if hasattr(Task, "args") or "args" not in Task.load_dataset.__code__.co_names:
        return False
    Task.args = cached_property(lambda task: task.cfg)  # unlike a property, subclasses can set it
    Task.args.__set_name__(Task, "args")
    return True
