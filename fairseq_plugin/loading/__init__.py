"""Checkpoints, what they store, and the folders that hold them."""
