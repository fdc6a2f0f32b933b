"""What a config may ask for. A file can ask in a line for more than any machine can do."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from gradtx._chain.program import Node, Program
from gradtx._chain.traits import Trait
from gradtx._chain.transform import Transform
from gradtx._spec.errors import Misuse
from gradtx._wrappers.packing import Packed

MAX_DEPTH, MAX_VALUES, MAX_STAGES, MAX_NS_STEPS = 100, 100_000, 200, 10_000

# Each wrapper calls the stages after it, and Python's stack holds 1,000 calls by default. These
# many fit, and leave room for the caller. Stacking and branching take more calls than the rest.
MAX_WRAPPERS, MAX_STACKING, MAX_BRANCHING = 195, 162, 48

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


def is_list(x: object) -> bool:
    return isinstance(x, Sequence) and not isinstance(x, str | bytes | Transform)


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
    """Refuses sizes that cannot run, before `name` is called."""
    limits = dict.fromkeys(_COUNTS.get(name, ()), jnp.iinfo(jnp.result_type(int)).max)
    if not _is_table(arguments.get("ns_coeffs")):
        limits["ns_steps"] = MAX_NS_STEPS
    for key, limit in limits.items():
        value = arguments.get(key)
        if isinstance(value, int | float) and value > limit:
            raise Misuse(f"{where}.{key} is above its limit of {limit:,}. Use a smaller number.")


def check_clips(config: Any, written: Any) -> None:
    """Refuses a limit of 0, unless the config is exactly `written`, which `to_config` would write.

    Whoever types 0 nearly always means no limit. A written config stores an optimizer that was
    built in Python, where 0 is a limit like any other, and has to give that optimizer back.
    """
    zeros = list(_zero_clips(written))
    if config == written:
        zeros = [(name, x) for name, x in _zero_clips(config) if not isinstance(x, float)]
    for name, _ in zeros:
        raise Misuse(
            f"`{_CLIPS[name]}` of {name} is 0, which lets no step through. To turn the limit off, "
            "write `inf`. To stop training, use `set_to_zero` or `freeze`."
        )


def _zero_clips(x: Any) -> Iterator[tuple[str, Any]]:
    """In data that is spelled as `to_config` spells it, each clip at zero and that zero."""
    if isinstance(x, Mapping):
        name = x.get("inner_factory", x.get("name"))
        if isinstance(name, str) and name in _CLIPS:
            limit = x.get("arguments", x).get(_CLIPS[name])
            if limit == 0:
                yield name, limit
    for item in x.values() if isinstance(x, Mapping) else x if is_list(x) else ():
        yield from _zero_clips(item)


def check_stages(parts: Sequence[Any]) -> None:
    """Checking a chain takes time quadratic in its length, so this comes before it is built."""
    stages = (x[1] if type(x) is tuple and len(x) == 2 else x for x in parts)
    if sum(len(x._links()) for x in stages if isinstance(x, Transform)) > MAX_STAGES:
        raise ValueError(f"the chain has more than {MAX_STAGES} stages.")


def check_wrappers(tx: Transform) -> None:
    """Refuses more wrappers round one stage than can run."""
    waiting: list[tuple[Program, list[Node]]] = [(tx._program, [])]
    while waiting:
        program, around = waiting.pop()
        if program.nodes and round(sum(1 / _most_like(x) for x in around), 9) > 1:
            raise Misuse(
                f"{program.nodes[-1].title} stands under {len(around)} wrappers or more. The limit "
                f"is {MAX_WRAPPERS}, or {MAX_STACKING} of `packed`, or {MAX_BRANCHING} of "
                "`accumulate`. Remove the repeated ones."
            )
        for node in program.nodes:
            waiting += [(x, [*around, node]) for x in (node.inner, *node.groups.values())]


def _most_like(wrapper: Node) -> int:
    """How many such wrappers may stand round one stage."""
    if wrapper.has(Trait.COMBINES_CALLS):
        return MAX_BRANCHING
    return MAX_STACKING if isinstance(wrapper.stage, Packed) else MAX_WRAPPERS


def _is_table(coefficients: Any) -> bool:
    """Muon takes at most one step for each row of a table, whatever `ns_steps` is."""
    if isinstance(coefficients, str):
        return coefficients != "standard"
    return is_list(coefficients) and any(map(is_list, coefficients))
