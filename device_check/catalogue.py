"""The groups of checks, in the order in which they run.

Each is a module with `ABOUT`, for the report, and `checks(small)`, which gives functions by name.
One of those returns a `Finding`, or the rows of a table of measurements. It does all its work when
it is called, so that its failure is its own.
"""

from device_check.checks import (
    chains,
    devices,
    gradients,
    matrices,
    memory,
    optimizers,
    precision,
    schedules,
    states,
    timings,
    wrappers,
)

GROUPS = {
    module.__name__.rpartition(".")[2]: module
    for module in (
        *(optimizers, schedules, chains, matrices, wrappers, precision),
        *(gradients, devices, states, timings, memory),
    )
}
