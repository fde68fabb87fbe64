"""Where the library's sources are, and what a build of them is called. The build hook runs this."""

import hashlib
from pathlib import Path

FOLDER = Path(__file__).parent


def library_path() -> Path:
    """Named after the sources' digest, so that a build of other sources is never found."""
    digest = hashlib.sha256()
    for source in sorted([*FOLDER.glob("*.cpp"), *FOLDER.glob("*.h")]):
        digest.update(source.read_bytes())
    return FOLDER / f"libnative-{digest.hexdigest()[:16]}.so"
