"""The mBART task reads `self.args`, which its base class has renamed to `cfg`."""

from fairseq.tasks.translation_from_pretrained_bart import TranslationFromPretrainedBARTTask


def apply() -> bool:
    TranslationFromPretrainedBARTTask.args = property(lambda task: task.cfg)
    return True
