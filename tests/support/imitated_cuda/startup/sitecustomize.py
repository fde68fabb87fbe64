"""Python imports this at start-up in the environment that `child_environment` makes."""

import atexit
import json
import os
from pathlib import Path

import imitated_cuda

options = json.loads(os.environ["IMITATED_CUDA"])
counts = Path(options.pop("counts"))
switch = imitated_cuda.imitate(**options)
gpu = switch.__enter__()


@atexit.register
def write_counts() -> None:
    (counts / f"gpu-{os.getpid()}.json").write_text(json.dumps(gpu.counts()))
    switch.__exit__(None, None, None)
