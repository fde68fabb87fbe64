"""Peak GPU memory of another process.

torch's own counter would miss CTranslate2, and nvidia-smi lists no processes in a container. So
this samples the whole device, which must be otherwise idle, and may miss a very short peak.
"""

import subprocess
from threading import Event, Thread

SECONDS_BETWEEN_READINGS = 0.2


class GpuMemoryWatch:
    def __init__(self, gpu_uuid: str | None) -> None:
        self._gpu_uuid = gpu_uuid
        self._mebibytes: list[int] = []
        self._stopped = Event()
        self._thread = Thread(target=self._read_until_stopped)

    def __enter__(self) -> "GpuMemoryWatch":
        if self._gpu_uuid is not None and self._read():
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join()

    @property
    def peak_bytes(self) -> int | None:
        """The most in use above the first reading; None with no GPU or no readings."""
        if len(self._mebibytes) < 2:
            return None
        return (max(self._mebibytes) - self._mebibytes[0]) * 2**20

    def _read_until_stopped(self) -> None:
        while not self._stopped.wait(SECONDS_BETWEEN_READINGS):
            self._read()

    def _read(self) -> bool:
        query = ["nvidia-smi", f"--id={self._gpu_uuid}", "--query-gpu=memory.used"]
        try:
            reading = subprocess.check_output([*query, "--format=csv,noheader,nounits"])
            self._mebibytes.append(int(reading))
        except (OSError, ValueError, subprocess.CalledProcessError):
            return False
        return True
