"""Optax's own tests, from its installed package, pass with our functions swapped in."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import flags_for_one_device

pytestmark = pytest.mark.sweep

CASES_OF_EACH = os.environ.get("GRADTX_OPTAX_CASES", "12")
"""How many cases of a parameterised test are run."""

# The other modules test losses, schedules, tree arithmetic and such, and call nothing of ours.
# Those of one line share a process. Those about sharding set the number of devices, so are alone.
MODULES = [
    ("_src", "alias base combine factorized float64 linesearch transform"),
    ("_src", "sharding"),
    ("contrib", "_common _complex_valued _galore _muon _reduce_on_plateau _sam _schedule_free"),
    ("contrib", "_sharding"),
    ("schedules", "_inject"),
    ("transforms", "_accumulation _adding _clipping _combining _conditionality"),
    ("transforms", "_constraining _freezing _layouts _masking _monitoring"),
    ("tree_utils", "_state_utils"),
]

FLOAT16 = "ValueError not raised", "float16 gets float32 slots, so no `eps` is too small for it"
# The tests that fail on purpose: what the failure says, and why it is meant.
DIFFERENT = {
    "ContribTest.test_eps_underflow_raises": FLOAT16,
    "FactorizedTest.test_epsilon_underflow_raises": FLOAT16,
    "TransformTest.test_eps_root_underflow_raises": FLOAT16,
    "TransformTest.test_eps_underflow_raises": FLOAT16,
    "AliasTest.test_explicit_dtype": (
        "params_dtype='bfloat16', state_dtype=None, opt_name='sgd_mom'",
        "without a count nothing can be rounded stochastically, so SGD's momentum is float32",
    ),
    "ConditionalityTest.test_apply_if_finite": (
        "jnp.isnan",
        "past its budget the guard keeps skipping, and never applies a NaN",
    ),
    "InjectHyperparamsTest.test_hyperparam_default_dtype": (
        "bfloat16",
        "injected values are float32, since in bfloat16 a `b2` of 0.999 is 1",
    ),
    "ScheduleFreeTest.test_explicit_dtype": (
        "params_dtype='bfloat16', state_dtype=None",
        "`z` takes the small steps, so it is float32 unless `state_dtype` says otherwise",
    ),
}


@pytest.mark.parametrize(("folder", "names"), MODULES)
def test_modules(folder, names):
    modules = [f"{folder}.{name}_test" for name in names.split()]
    process = subprocess.run(
        [sys.executable, "-m", "tests.optax.run_suite", CASES_OF_EACH, *modules],
        env=os.environ | {"XLA_FLAGS": flags_for_one_device()},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    outcomes = json.loads(process.stdout.splitlines()[-1])
    for module in modules:
        outcome = outcomes[module]
        assert outcome["calls"] > 0, module
        assert outcome["declined"] == {}, module
        for function, failures in outcome["failures"].items():
            for failure in failures:
                assert function in DIFFERENT, failure
                assert DIFFERENT[function][0] in failure
