"""Running an example in a process of its own."""

import os
import signal
import subprocess
import sys

import pytest

from tests.examples.running import EXAMPLES
from tests.helpers import flags_for_one_device

# Every script runs under this hook. It needs Linux's /proc, and does nothing elsewhere.
OPEN_FILES_AS_ON_WINDOWS = """
import glob, os, sys

def refuse_to_move_or_remove_open_files(event, args):
    for path in args[: {"os.remove": 1, "os.rename": 2}.get(event, 0)]:
        path = os.path.realpath(os.fsdecode(path))
        if path.endswith((".safetensors", ".msgpack", ".json", ".draft")):
            with open("/proc/self/maps") as maps:
                held = [*maps.read().split(), *map(os.path.realpath, glob.glob("/proc/self/fd/*"))]
            if path in held:
                raise PermissionError(f"Windows cannot move or remove {path}, which is open")

if sys.platform == "linux":
    sys.addaudithook(refuse_to_move_or_remove_open_files)
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs a script and gives what it printed. Scripts that run again reuse their compilations.

    They compile without optimisation. Tests of the longer runs clear the flags.
    """
    folder = tmp_path_factory.mktemp("examples")
    (folder / "sitecustomize.py").write_text(OPEN_FILES_AS_ON_WINDOWS)
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(folder), str(EXAMPLES.parent)]),
        "HF_HUB_OFFLINE": "1",
        "JAX_PLATFORMS": "cpu",
        "JAX_COMPILATION_CACHE_DIR": str(folder / "cache"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "XLA_FLAGS": flags_for_one_device(),
    }

    def run(script, *args, interrupt=False, **variables):
        command = [sys.executable, EXAMPLES / f"{script}.py", "--quick", *args]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(
            command, cwd=folder, env=env | variables, bufsize=0, **pipes
        ) as process:
            early = b""
            if interrupt:
                while b"step/s" not in early and (more := process.stderr.read(1024)):
                    early += more  # Until the progress bar appears.
                process.send_signal(signal.SIGINT)
            stdout, stderr = process.communicate()
        assert process.returncode == (130 if interrupt else 0), (early + stderr).decode()
        return (stdout + stderr).decode()

    return run
