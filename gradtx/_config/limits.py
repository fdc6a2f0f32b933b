"""What a config may ask for. A file can ask in a line for more than any machine can do."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from gradtx._chain.transform import Transform
from gradtx._spec.errors import Misuse, warn

MAX_DEPTH, MAX_VALUES, MAX_STAGES, MAX_NS_STEPS = 100, 100_000, 200, 10_000

# Each wrapper calls the stages after it, and Python's stack holds 1,000 calls by default. Any kind
# of wrapper fits at the first number, and in Python 3.11 no kind fits beyond the second.
SAFE_WRAPPERS, MAX_WRAPPERS = 32, 195

# The arguments that are compared with a counter in the state.
_COUNTS = {
    "MultiSteps": ["every_k_schedule"],
    "accumulate": ["k"],
    "apply_if_finite": ["max_consecutive_errors"],
    "average_params": ["overwrite_every"],
    "dynamic_loss_scale": ["growth_interval"],
    "reduce_on_plateau": ["patience", "cooldown", "accumulation_size"],
    "scale_by_soap": ["precondition_frequency"],
    "skip_spikes": ["warmup_steps", "patience"],
    "soap": ["precondition_frequency"],
}
# The limits that let no step through at 0, which many trainers' configs use for "no limit".
_CLIPS = {
    "adafactor": "clipping_threshold",
    "adaptive_grad_clip": "clipping",
    "clip": "max_delta",
    "clip_by_block_rms": "threshold",
    "clip_by_global_norm": "max_norm",
    "clip_by_norm": "max_norm",
    "polyak_sgd": "max_learning_rate",
    "rprop": "max_step_size",
    "scale_by_polyak": "max_learning_rate",
    "scale_by_rprop": "max_step_size",
    "skip_spikes": "max_norm",
}


def is_list(x: Any) -> bool:
    return isinstance(x, Sequence) and not isinstance(x, str | bytes)


def check_size(config: Any) -> None:
    """Refuses what is not data, and what is too large, as cycles and YAML's aliases can make it."""
    waiting, values = [(config, 0)], 1
    while waiting:
        x, depth = waiting.pop()
        if not (isinstance(x, Mapping) or is_list(x)):
            if not (x is None or isinstance(x, str | int | float)):
                raise Misuse(f"a config is plain data, but it holds a {type(x).__name__}.")
            continue
        values += len(x)
        if depth >= MAX_DEPTH:
            raise Misuse(f"the config is nested deeper than the limit of {MAX_DEPTH}.")
        if values > MAX_VALUES:
            raise Misuse(f"the config has more than {MAX_VALUES:,} values.")
        waiting += [(item, depth + 1) for item in (x.values() if isinstance(x, Mapping) else x)]


def check_arguments(name: str, arguments: Mapping[str, Any], where: str) -> None:
    """Refuses sizes that cannot run, and warns of a clip at zero, before `name` is called."""
    limits = dict.fromkeys(_COUNTS.get(name, ()), jnp.iinfo(jnp.result_type(int)).max)
    if not _is_table(arguments.get("ns_coeffs")):
        limits["ns_steps"] = MAX_NS_STEPS
    for key, limit in limits.items():
        value = arguments.get(key)
        if isinstance(value, int | float) and value > limit:
            raise Misuse(f"{where}.{key} is above its limit of {limit:,}. Use a smaller number.")
    if name in _CLIPS and arguments.get(_CLIPS[name]) == 0:
        warn(
            f"from_config: {where}.{_CLIPS[name]} is 0, so {name} lets no gradient through. To "
            "turn the limit off, write `inf`."
        )


def check_stages(parts: Sequence[Any]) -> None:
    """Checking a chain takes time quadratic in its length, so this comes before it is built."""
    stages = (x[1] if isinstance(x, tuple) and len(x) == 2 else x for x in parts)
    if sum(len(x._links()) for x in stages if isinstance(x, Transform)) > MAX_STAGES:
        raise ValueError(f"the chain has more than {MAX_STAGES} stages.")


def check_wrappers(tx: Transform) -> None:
    """Refuses more wrappers round one stage than can run, and warns of more than surely can."""
    deepest, waiting = 0, [(tx._program, 0)]
    while waiting:
        program, depth = waiting.pop()
        for node in program.nodes:
            deepest = max(deepest, depth)
            waiting += [(x, depth + 1) for x in (node.inner, *node.stage.groups().values())]
    found = f"a stage stands under {deepest} wrappers, such as guards or `accumulate`"
    if deepest > MAX_WRAPPERS:
        raise Misuse(f"{found}, and the limit is {MAX_WRAPPERS}. Remove the repeated ones.")
    if deepest > SAFE_WRAPPERS:
        warn(
            f"from_config: {found}. With more than {SAFE_WRAPPERS}, a step may exceed Python's "
            "recursion limit. Remove the repeated ones."
        )


def _is_table(coefficients: Any) -> bool:
    """Muon takes at most one step for each row of a table, whatever `ns_steps` is."""
    if isinstance(coefficients, str):
        return coefficients != "standard"
    return is_list(coefficients) and any(map(is_list, coefficients))
