"""Reading and setting scalars in a state, without the optimizer that made it."""

import functools
import math
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx._chain.foreign import Foreign
from gradtx._chain.stage import Stage
from gradtx._chain.transform import Transform
from gradtx._inspect.containers import for_nnx_update, state_in
from gradtx._inspect.optax_table import INJECTIONS, INNER, PARTITIONS, TABLE, kind_of, own_fields
from gradtx._inspect.ranges import check_range
from gradtx._spec import numerics
from gradtx._spec.arguments import check_not_flushed, wrong_type
from gradtx._spec.errors import OVERWRITTEN, nearest, quoted
from gradtx._spec.trees import dtype_of, is_array, rebox, unbox

# How the values of several stages in one chain combine. By default the first by name counts.
_REPORTED = {
    "learning_rate": None,
    "loss_scale": None,
    "update_norm": None,
    "plateau_scale": None,
    "mini_step": None,
    "estim_lr": None,
    "skipped": jnp.logical_or,
    "stalled": jnp.logical_or,
    "consecutive_skips": jnp.maximum,
    "total_skips": jnp.maximum,
}


def metrics(state: Any) -> dict[str, jax.Array]:
    """The scalars that the stages of a chain report. It works under `jit`.

    | Key | Meaning |
    |---|---|
    | `step` | optimizer steps applied so far; skipped calls and micro-batches do not count |
    | `learning_rate` | the rate last used |
    | `grad_norm` | the last gradient's norm, unscaled and before clipping, from a clip or guard |
    | `update_norm` | the same from a clip or guard that stands after the optimizer's rule |
    | `loss_scale` | the scale to use next |
    | `skipped` | whether a guard skipped the last call |
    | `consecutive_skips`, `total_skips` | how many calls it has skipped |
    | `stalled` | whether `apply_if_finite` has exceeded `max_consecutive_errors` |
    | `mini_step` | the micro-batches accumulated since the last optimizer step |
    | `plateau_scale`, `estim_lr` | the factor of `reduce_on_plateau`; Prodigy's estimate |

    A group's keys are `label/name`. In place of the state, it also takes what holds one as
    `opt_state`, such as a `TrainState` or an `nnx.Optimizer`. From a state of `gradtx.optax` it
    reports what Optax's classes keep: no norm from a clip, and a rate only if that is injected.

    Examples:
        >>> tx, w = gradtx.adam(0.5), jnp.ones(2)
        >>> _, state = tx.update(w, tx.init(w))
        >>> {name: x.item() for name, x in gradtx.metrics(state).items()}
        {'step': 1, 'learning_rate': 0.5}
    """
    state = state_in(state)
    found = _metrics(state)
    is_empty = isinstance(state, Mapping | tuple) and not jax.tree.leaves(state)
    if isinstance(state, Transform) or not (found or is_empty or _is_a_state(state)):
        raise ValueError(
            f"metrics: this {type(state).__name__} holds the state of no gradtx stage. Pass the "
            "state that `init`, `update` or `step` returned."
        )
    return found


def _is_a_state(state: Any) -> bool:
    """Whether it has one of our stages or a named tuple, as Optax's are. It may report nothing."""
    if isinstance(state, Mapping):
        dicts = {name for name in state if isinstance(state[name], Mapping)}
        has_stage = Foreign.name in state or bool(dicts & _stage_names())
        return has_stage or any(_is_a_state(state[name]) for name in state)
    return isinstance(state, tuple) and bool(kind_of(state) or any(map(_is_a_state, state)))


def _stage_names(kind: type[Stage] = Stage) -> set[str]:
    return {name for cls in kind.__subclasses__() for name in (cls.name, *_stage_names(cls))}


def _check_not_overwritten(state: Any) -> None:
    if isinstance(state, Mapping) and any(isinstance(state[name], Mapping) for name in state):
        for name in (name for name in state if dtype_of(state[name]) is not None):
            if name in _stage_names() - {Foreign.name}:  # Foreign state may be one array.
                hint = OVERWRITTEN.format(name)
                raise ValueError(f"metrics: {name!r} should be a stage's dict. {hint}")


def _metrics(state: Any) -> dict[str, jax.Array]:
    _check_not_overwritten(state)
    stages, found, of_groups = [], {}, dict[str, jax.Array]()
    for stage in _stages(state):
        if _holds_groups(stage):
            for label, group in stage.items():
                of_groups |= {f"{label}/{name}": x for name, x in _metrics(group).items()}
        else:
            stages.append({k: unbox(x) for k, x in stage.items() if is_array(unbox(x))})

    def reported(name: str) -> list[jax.Array]:
        return [stage[name] for stage in stages if name in stage]

    counts = [stage["count"] for stage in stages if {"count", "learning_rate"} <= set(stage)]
    if counts:
        found["step"] = functools.reduce(jnp.minimum, counts)
    elif counts := [x for name, x in of_groups.items() if name.endswith("/step")]:
        found["step"] = functools.reduce(jnp.maximum, counts)
    elif counts := reported("count") + reported("windows") + reported("accepted"):
        found["step"] = functools.reduce(jnp.minimum, counts)
    if norms := reported("grad_norm") or reported("checked_norm"):
        found["grad_norm"] = functools.reduce(jnp.maximum, norms)  # Of two clips, the first one's.
        for guard in (stage for stage in stages if "checked_norm" in stage):
            # The clip did not see this gradient if an `accumulate` lies between them.
            missed = guard["skipped"] & jnp.isfinite(found["grad_norm"])
            found["grad_norm"] = jnp.where(missed, guard["checked_norm"], found["grad_norm"])
    for name, combine in _REPORTED.items():
        if values := reported(name):
            found[name] = functools.reduce(combine, values) if combine else values[0]
    return found | of_groups


def entries_called(state: Any, name: str) -> list[jax.Array]:
    """The entry `name` of each stage outside groups that has one."""
    return [unbox(stage[name]) for stage in _stages(state) if name in stage]


def loss_scales(state: Any) -> list[jax.Array]:
    return entries_called(state_in(state), "loss_scale")


def scale_loss(loss: jax.Array, state: Any) -> jax.Array:
    """The loss, in float32 or wider, times the scale of the chain's loss-scaling stage."""
    scales = loss_scales(state)
    if len(scales) != 1:
        raise ValueError(
            f"scale_loss: the state must have one dynamic_loss_scale or static_loss_scale, but has "
            f"{len(scales)}. The order of the arguments is (loss, state)."
        )
    if scales[0].shape:
        raise ValueError("scale_loss: the state has a replica axis. Call this inside the map.")
    dtype = numerics.wide(jnp.result_type(loss))
    return numerics.cast(loss, dtype) * numerics.cast(scales[0], dtype)


def set_hyperparams(state: Any, group: Any = None, **values: Any) -> Any:
    """A copy of the state in which hyperparameters from `inject_hyperparams` have new values.

    Shapes, dtypes and shardings stay as they are, so the step is not compiled again. A value
    that the optimizer's constructor would refuse is refused here too, unless it is traced.

    Args:
        group: The label of a group of `partition`, or a path of labels such as "outer/inner".
            Without it, every stage that has the hyperparameter gets the value.
        values: Numbers. For a state from `vmap`, also arrays with one number for each member.
    """
    if state_in(state) is not state and not isinstance(state, tuple):
        raise ValueError(
            f"set_hyperparams: pass the `opt_state` of this {type(state).__name__}, and put the "
            "result back, as in `nnx.update(x.opt_state, set_hyperparams(x.opt_state, ...))` or "
            "`x.replace(opt_state=set_hyperparams(x.opt_state, ...))`."
        )
    numbers = {name: _numbers_in(name, value) for name, value in values.items()}
    known, labels = set[str](), list[str]()

    def visit(node: Any, path: str) -> Any:
        if kind_of(node) in PARTITIONS:
            return node._replace(inner_states=visit_groups(node.inner_states, path))
        if kind_of(node) in INJECTIONS:
            scheduled = getattr(node, "hyperparams_states", ())
            own = visit_stage(own_fields(node) | {"scheduled": scheduled}, path, None)
            inner = visit(node.inner_state, path)
            return node._replace(hyperparams=own["hyperparams"], inner_state=inner)
        if isinstance(node, tuple | list):
            return _with_parts(node, {i: visit(x, path) for i, x in enumerate(node)})
        if _is_named_chain(node):
            return OrderedDict((name, visit(x, path)) for name, x in node.items())
        if not isinstance(node, Mapping):
            return node
        return _with_parts(node, {name: visit_stage(node[name], path, node) for name in node})

    def visit_groups(groups: Any, path: str) -> Any:
        labels.extend(f"{path}{label}" for label in groups)
        return _with_parts(groups, {k: visit(x, f"{path}{k}/") for k, x in groups.items()})

    def visit_stage(stage: Any, path: str, chain: Any) -> Any:
        """`chain` is the dict that holds the stage. Optax's has none, and takes any number."""
        if isinstance(stage, tuple | list):  # A foreign stage, which may hold a gradtx one.
            return visit(stage, path)
        if _holds_groups(stage):
            return visit_groups(stage, path)
        inside = group is None or path.startswith(f"{group}/")
        if not (inside and isinstance(stage, Mapping) and "hyperparams" in stage):
            return stage
        old = stage["hyperparams"]
        known.update(old)
        if scheduled := [name for name in values if name in stage.get("scheduled", ())]:
            raise ValueError(f"set_hyperparams: {quoted(scheduled)} follows a schedule.")
        new = {name: _like(name, old[name], x) for name, x in values.items() if name in old}
        for name in new if chain is not None else ():
            for number in numbers[name]:
                check_range(name, _as_stored(name, number, old[name]), list(old), list(chain))
        return {**stage, "hyperparams": {**old, **new}}

    result = visit(state, "")
    if group is not None and str(group) not in labels:
        raise ValueError(f"set_hyperparams: there is no group {group!r}, only {labels}.")
    for name in values.keys() - known:
        hint = f"The nearest are {nearest(name, sorted(known))}." if known else ""
        raise ValueError(
            f"set_hyperparams: the state has no hyperparameter {name!r}. "
            + (hint or "Build the optimizer as in `inject_hyperparams(adam)(learning_rate=1e-3)`.")
        )
    return for_nnx_update(result)


def _numbers_in(name: str, value: object) -> list[float]:
    """The elements of a new value that are not traced. None of them may be NaN."""
    if isinstance(value, list | tuple):
        return [number for x in value for number in _numbers_in(name, x)]
    if isinstance(value, jax.core.Tracer):
        return []
    if is_array(value):
        return _numbers_in(name, np.asarray(value).tolist())
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise wrong_type(f"set_hyperparams: `{name}`", "a number", value)
    if math.isnan(value):
        raise ValueError(f"set_hyperparams: `{name}` must be a number, but is nan.")
    return [value]


def _as_stored(name: str, number: float, node: object) -> float:
    """The number as the state will hold it. In float32, 1 - 1e-9 is 1."""
    dtype = numerics.wide(jnp.result_type(unbox(node)))
    check_not_flushed(number, dtype, f"set_hyperparams: `{name}`")
    return float(dtype.type(number))


def _with_parts(node: Any, parts: dict[Any, Any]) -> Any:
    """A container with new parts. If none has changed it stays as it is, whatever its class."""
    if all(part is node[key] for key, part in parts.items()):
        return node
    if isinstance(node, Mapping):
        return parts
    return node._make(parts.values()) if hasattr(node, "_fields") else type(node)(parts.values())


def _like(name: str, node: Any, value: Any) -> Any:
    old, value = unbox(node), jnp.asarray(value) if isinstance(value, list | tuple) else value
    if np.shape(value) not in ((), np.shape(old)):
        raise ValueError(
            f"set_hyperparams: `{name}` has shape {np.shape(value)}, but the state's has shape "
            f"{np.shape(old)}. Pass one number, or one for each member of a state from `vmap`."
        )
    new = jnp.full_like(old, value)
    concrete = isinstance(old, jax.Array) and not isinstance(old, jax.core.Tracer)
    return rebox(node, jax.device_put(new, old.sharding) if concrete and old.committed else new)


def _stages(state: Any) -> Iterator[Mapping[Any, Any]]:
    """The stages' dicts in a state. Optax's named tuples are read as the stages that they match."""
    kind = kind_of(state)
    if kind in PARTITIONS:
        yield {label: dict(enumerate(_stages(x))) for label, x in state.inner_states.items()}
    elif kind in TABLE:
        entries = TABLE[kind].scalars({k: unbox(x) for k, x in own_fields(state).items()})
        yield entries | _rate_in(entries.get("hyperparams", {}))
        for name in INNER:
            yield from _stages(getattr(state, name, None))
    elif isinstance(state, tuple | list):
        for part in state:
            yield from _stages(part)
    elif _is_named_chain(state):
        yield from _stages(list(state.values()))
    elif isinstance(state, Mapping):
        for name in sorted(state, key=str):
            if isinstance(state[name], Mapping):
                yield state[name]


def _rate_in(hyperparams: Mapping[str, Any]) -> dict[str, Any]:
    rate = unbox(hyperparams.get("learning_rate"))
    return {} if rate is None else {"learning_rate": jnp.asarray(rate)}


def _is_named_chain(state: Any) -> bool:
    return isinstance(state, OrderedDict) and any(isinstance(x, tuple) for x in state.values())


def _holds_groups(stage: Any) -> bool:
    # Any other stage with a tree in its state has a scalar beside it.
    return isinstance(stage, Mapping) and all(isinstance(x, Mapping) for x in stage.values())
