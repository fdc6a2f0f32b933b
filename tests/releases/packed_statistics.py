"""States in which release 0.2.0 packed Flax's float8 statistics together with parameters.

With that release unpacked in RELEASE, this recorded `packed_statistics_0.2.0.msgpack.gz`:

    PYTHONPATH=RELEASE:. python -P -m tests.releases.packed_statistics
"""

from pathlib import Path

import numpy as np

import gradtx
from tests.releases.refused import ADAM, Case, record_all

FILE = Path(__file__).resolve().with_name("packed_statistics_0.2.0.msgpack.gz")

STATISTICS = {"history": np.ones(256, "f"), "scale": np.ones(1, "f"), "alone": np.ones(2, "f")}
WEIGHTS = {
    "a": np.linspace(1, 2, 256, dtype="f"),
    "b": np.linspace(2, 3, 256, dtype="f"),
    "gain": np.full(1, 2, "f"),
}
# A stack lies at its first member's place, and "Dense" < "_overwrite_with_gradient" < "params".
FIRST = {"params": WEIGHTS, "_overwrite_with_gradient": STATISTICS}
LAST = {"Dense": WEIGHTS, "_overwrite_with_gradient": {"history": STATISTICS["history"]}}
PACKED = gradtx.chain(gradtx.packed(), ADAM)
CASES = {
    "first": Case(PACKED, None, FIRST),
    "last": Case(PACKED, None, LAST),
    "int8": Case(gradtx.chain(gradtx.compress_state("int8"), PACKED), None, FIRST),
}

if __name__ == "__main__":
    record_all(CASES, FILE)
