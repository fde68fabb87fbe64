"""The benchmarks and the demo, which drive fairseq's real commands. See `python -m benchmarks`."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build"

sys.path.append(str(ROOT / "tests" / "support"))  # The imitated device lives with the tests.
