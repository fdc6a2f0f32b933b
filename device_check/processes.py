"""Running checks in workers, one process at a time.

The parent never starts JAX: a TPU serves only one process, and the peak memory is a high-water mark
for a whole process. It also outlives a worker that a compiler or a driver brings down.
"""

import collections
import contextlib
import json
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from device_check.records import MARK, Result, Setting
from device_check.requirements import ROOT

ALONE = "memory/"
"""Each check of this group gets a process to itself."""


class Stopped(Exception):
    """A worker died or hung before it answered."""


class Runner:
    """`catalogue` names a module with `GROUPS`, as in `device_check.catalogue`."""

    def __init__(self, catalogue: str, small: bool, timeout: float) -> None:
        self._request, self._timeout = {"catalogue": catalogue, "small": small}, timeout

    def setting(self) -> Setting:
        with self._worker(None) as receive:
            return Setting(*receive())

    def results(self, names: list[str]) -> Iterator[Result]:
        waiting = collections.deque(x for x in names if not x.startswith(ALONE))
        while waiting:
            yield from self._until_one_raises(waiting)
        for name in (x for x in names if x.startswith(ALONE)):
            yield from self._until_one_raises(collections.deque([name]))

    def _until_one_raises(self, waiting: collections.deque[str]) -> Iterator[Result]:
        """Takes checks off `waiting`, for as long as one worker's device can be trusted."""
        with self._worker(list(waiting)) as receive:
            is_sound = True
            while waiting and is_sound:
                name = waiting.popleft()
                try:
                    result, is_sound = receive()
                    yield Result(*result)
                except Stopped as error:
                    is_sound = False
                    yield Result(name, "failed", str(error))

    @contextlib.contextmanager
    def _worker(self, names: list[str] | None) -> Iterator[Callable[[], Any]]:
        """Starts a worker, and gives the function that waits for its next record."""
        process = subprocess.Popen(
            [sys.executable, "-m", "device_check.worker"],
            cwd=ROOT,
            env=_environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
        lines = queue.SimpleQueue[str | None]()

        def read() -> None:
            with process.stdout:
                for line in process.stdout:
                    lines.put(line)
            lines.put(None)

        def receive() -> Any:
            said = collections.deque[str](maxlen=12)
            try:
                while (line := lines.get(timeout=self._timeout)) is not None:
                    if MARK in line:
                        return json.loads(line.partition(MARK)[2])
                    said.append(line)
                how = f"ended with status {process.wait()}"
            except queue.Empty:
                how = f"was stopped after {self._timeout:g} s without an answer"
            raise Stopped(f"The process {how}.\n{''.join(said)}".strip())

        threading.Thread(target=read, daemon=True).start()
        try:
            with process.stdin:
                json.dump(self._request | {"names": names}, process.stdin)
            yield receive
            # A worker that exits by itself leaves the device free for the next one.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(min(self._timeout, 30))
        finally:
            process.kill()
            process.wait()


def _environment() -> dict[str, str]:
    # Left alone, JAX takes three quarters of a GPU, which fails if something else is using it.
    environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ}
    platforms = environment.get("JAX_PLATFORMS")
    if platforms and "cpu" not in platforms.split(","):  # The references run there.
        environment["JAX_PLATFORMS"] = f"{platforms},cpu"
    return environment | {
        "JAX_ENABLE_X64": "0",
        "JAX_ENABLE_COMPILATION_CACHE": "0",  # Compile times are from scratch.
        "PYTHONIOENCODING": "utf-8",
    }
