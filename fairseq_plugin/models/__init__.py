"""Architectures, tasks and criteria. Importing this registers them with fairseq."""
