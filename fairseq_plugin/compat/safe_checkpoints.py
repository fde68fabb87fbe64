"""torch 2.6 loads with `weights_only`, which refuses the records in a fairseq checkpoint."""

import argparse

import torch


def apply() -> bool:
    torch.serialization.add_safe_globals([argparse.Namespace])
    return True
