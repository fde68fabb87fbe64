"""An ensemble's step as a module of its own, and as files that need only torch."""

from fairseq_plugin.export.ensemble import EnsembleEncoder, EnsembleStep

__all__ = ["EnsembleEncoder", "EnsembleStep"]
