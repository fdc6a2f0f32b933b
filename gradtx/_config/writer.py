"""Writing the call that built an optimizer as plain data."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx._config.hints import folded
from gradtx._config.limits import check_size
from gradtx._schedules.schedule import ScalesByStep
from gradtx._spec.arguments import Kind, check_argument, kind_of
from gradtx._spec.errors import Misuse, blaming
from gradtx._spec.selectors import MaskKind
from gradtx._spec.values import CONSTRUCTORS, Call, Value, declared
from gradtx._transforms.by_path import FactorsKind


def to_config(tx: Any) -> dict[str, Any]:
    """A built-in transform, schedule or selector as data for JSON, YAML or TOML.

    Each call becomes a dict of its `name` and those arguments that are not at their defaults.
    Plain functions, foreign stages and your own rules are code, and are refused.

    Examples:
        >>> gradtx.to_config(gradtx.adamw(1e-3, mask=gradtx.select(min_ndim=2)))
        {'name': 'adamw', 'learning_rate': 0.001, 'mask': {'name': 'select', 'min_ndim': 2}}
    """
    with blaming("to_config"):
        if not isinstance(tx, Value):
            raise _refusal(tx, "config")
        config = as_data(tx)
        check_size(config)
    return dict(config)


def as_data(value: Value) -> Any:
    """`to_config`, without its checks."""
    return _of_value(value, None, "config")


def key_of(parameter: inspect.Parameter) -> str:
    return "stages" if parameter.name == "args" else parameter.name


def _of_call(call: Call, where: str) -> dict[str, Any]:
    if call.maker is None:
        return {"name": call.name} | _of_arguments(call, where)
    (factory,) = call.maker.args
    if CONSTRUCTORS.get(call.name) is not factory:
        raise _refusal(factory, f"{where}.inner_factory")
    options = {
        key: list(x) if isinstance(x, tuple) else _of_value(x, None, f"{where}.{key}")
        for key, x in call.maker.kwargs.items()
    }
    arguments = _of_arguments(call, f"{where}.arguments")
    return {"name": call.maker.name, "inner_factory": call.name, **options, "arguments": arguments}


def _of_arguments(call: Call, where: str) -> dict[str, Any]:
    config: dict[str, Any] = {}
    build = CONSTRUCTORS[call.name]
    for parameter in inspect.signature(build).parameters.values():
        key, annotation = key_of(parameter), declared(build)[parameter.name]
        if parameter.kind is parameter.VAR_POSITIONAL and call.args:
            items = [list(x) if type(x) is tuple else x for x in call.args]
            config[key] = _of_value(items, None, f"{where}.{key}")
        elif key in call.kwargs:
            value = check_argument(annotation, call.kwargs[key], f"{where}.{key}")
            config[key] = _of_value(value, kind_of(annotation), f"{where}.{key}")
    return config


def _of_value(x: Any, kind: Kind | None, where: str) -> Any:
    """`kind` reads strings such as "inf" back. Without one, a value must say what it is."""
    kind = None if isinstance(kind, MaskKind | FactorsKind) else kind
    if isinstance(x, jax.Array | np.ndarray | np.generic) and not isinstance(x, jax.core.Tracer):
        if x.size != 1 or (x.ndim and kind is None):
            return {"name": "array", "items": x.tolist()}
        x = x.item()
    if isinstance(x, Value) and x.call and (x.call.maker or x.call.name in CONSTRUCTORS):
        return _of_call(x.call, where)
    if x is None:
        return "none" if kind else {"name": "none"}
    if isinstance(x, float) and not math.isfinite(x):
        return str(x) if kind else {"name": "float", "value": str(x)}
    if type(x) in (bool, int, float, str):
        return x
    if isinstance(x, np.dtype) or (isinstance(x, type) and jnp.dtype(x).kind != "O"):
        return jnp.dtype(x).name
    if type(x) in (list, tuple):
        items = [_of_value(item, kind, f"{where}[{i}]") for i, item in enumerate(x)]
        return items if kind or type(x) is list else {"name": "tuple", "items": items}
    if not isinstance(x, Mapping):
        raise _refusal(x, where)
    values = {key: _of_value(item, kind, f"{where}.{key}") for key, item in x.items()}
    if isinstance(kind, ScalesByStep) or all(type(k) is str and folded(k) != "name" for k in x):
        return {str(key): item for key, item in values.items()}
    pairs = [[_of_value(key, None, where), item] for key, item in values.items()]
    return {"name": "dict", "items": pairs}


def _refusal(x: object, where: str) -> Misuse:
    if isinstance(x, jax.core.Tracer):
        what = "a traced value"
    elif hasattr(x, "init") and hasattr(x, "update"):
        what = "a foreign stage or a rule of your own"
    elif callable(x) and hasattr(x, "__name__"):
        what = f"the function `{x.__name__}`"
    else:
        what = f"of type {type(x).__name__}"
    return Misuse(
        f"{where} is {what}. A config holds only gradtx's own stages, schedules and selectors, "
        "and plain data."
    )
