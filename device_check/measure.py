"""A process that takes one measurement on the device, and prints the result as JSON.

`python -m device_check.measure NAME small|full`. Without arguments, it prints the `Setting`.
"""

import json
import sys

import jax

import gradtx
from benchmarks import results
from device_check import memory, timings
from device_check.results import Result, Setting

GROUPS = {"timings": timings, "memory": memory}


def setting() -> Setting:
    names = [f"{group}/{case}" for group in GROUPS for case in GROUPS[group].cases_of(small=True)]
    about = {group: " ".join(module.ABOUT.split()) for group, module in GROUPS.items()}
    device = jax.default_backend(), results.device(), jax.local_device_count()
    return Setting(*device, gradtx.__version__, names, about)


def measure(name: str, size: str) -> Result:
    group, _, case = name.partition("/")
    try:
        return Result(name, "measured", rows=GROUPS[group].cases_of(size == "small")[case]())
    except NotImplementedError as error:
        # JAX raises the same exception for an operation that a device lacks, and that is a failure.
        if "needs JAX" not in str(error):
            raise
        return Result(name, "skipped", str(error))


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:]) if sys.argv[1:] else setting()))
