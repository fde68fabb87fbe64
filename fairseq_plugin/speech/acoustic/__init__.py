"""Acoustic models, run so that an utterance's output does not depend on its batch."""
