"""`--arch extended_transformer`, its task and its criterion. Importing this registers them."""

from fairseq_plugin.models import criterion, task, transformer

__all__ = ["criterion", "task", "transformer"]
