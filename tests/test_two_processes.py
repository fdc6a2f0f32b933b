import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import assert_close, train
from tests.two_processes import GRADS, INNER, START, TABLE


@pytest.mark.sweep
def test_two_processes_equal_one_and_skip_together():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    env = {k: v for k, v in os.environ.items() if k != "XLA_FLAGS" and "proxy" not in k.lower()}
    options = {
        "stdout": subprocess.PIPE,
        "text": True,
        "env": env,
        "cwd": Path(__file__).parents[1],
    }
    command = [sys.executable, "-m", "tests.two_processes", address]
    workers = [subprocess.Popen([*command, str(rank)], **options) for rank in range(2)]
    try:
        outputs = [worker.communicate(timeout=180)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    first, second = (json.loads(output.splitlines()[-1]) for output in outputs)
    assert first == second
    assert_close(np.array(first["migrated"]), np.pad(0.1 * TABLE, [(0, 2), (0, 0)]))
    assert np.flatnonzero(first["skipped"]).tolist() == [3]
    assert_close(np.array(first["params"]), train(INNER, START, np.delete(GRADS, 3, 0).mean(1))[0])
