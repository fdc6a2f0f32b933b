"""Runs some of Optax's own test modules after `gradtx.optax.install()`.

    python -m tests.optax.run_suite CASES_OF_EACH_TEST _src.alias_test ...

It prints each module's outcome as JSON.
"""

import collections
import importlib
import json
import sys
import unittest
import zlib
from unittest import mock

import jax
from absl import flags

import gradtx.optax
from gradtx._optax import adapter
from gradtx._optax.adapter import Adapter


def cases_in(suite):
    for test in suite:
        yield from cases_in(test) if isinstance(test, unittest.TestSuite) else [test]


def function_of(case):
    """The name of the test function, of which a parameterised test has many cases."""
    method = getattr(case, case._testMethodName)
    return f"{type(case).__name__}.{getattr(method, '__wrapped__', method).__name__}"


def outcome_of(name, most):
    if name == "_src.sharding_test":  # It would ask for these devices by replacing XLA's flags.
        jax.config.update("jax_num_cpu_devices", 8)
        jax.devices()
    module = importlib.import_module(f"optax.{name}")
    by_function = collections.defaultdict(list)
    for case in cases_in(unittest.defaultTestLoader.loadTestsFromModule(module)):
        by_function[function_of(case)].append(case)

    calls, advance = [], Adapter._advance
    # Where the engine declines a call, Optax's code runs, and a test of that would prove nothing.
    declined = collections.Counter()

    def counted(*args, **kwargs):
        calls.append(None)
        return advance(*args, **kwargs)

    ran, failures = 0, {}
    with (
        mock.patch("gradtx._optax.eager.suits_optax", lambda *args: False),
        mock.patch.object(Adapter, "_advance", counted),
        mock.patch.object(adapter, "warn", lambda message: declined.update([str(message)])),
    ):
        for function, cases in by_function.items():
            cases.sort(key=lambda case: zlib.crc32(case._testMethodName.encode()))
            result = unittest.TestResult()
            unittest.TestSuite(cases[:most]).run(result)
            ran += result.testsRun
            if failed := result.failures + result.errors:
                failures[function] = [f"{case}\n{text}" for case, text in failed]
    jax.config.update("jax_enable_x64", False)  # Some tests leave it on.
    return {"ran": ran, "calls": len(calls), "declined": declined, "failures": failures}


if __name__ == "__main__":
    gradtx.optax.install()
    flags.FLAGS.mark_as_parsed()
    print(json.dumps({name: outcome_of(name, int(sys.argv[1])) for name in sys.argv[2:]}))
