"""The public functions, classes and members of the gradtx that is imported, as plain data."""

import inspect
import typing

import jax
import jax.numpy as jnp

import gradtx
from tests.releases import chains

TRANSFORM = "init update step __iter__"
RULE = "slots carried scalars apply measure conclude routes reaches elementwise sparse batched name"
MEMBERS = {
    "Transform": TRANSFORM,
    "GradientTransformation": TRANSFORM,
    "MultiSteps": f"{TRANSFORM} has_updated gradient_transformation",
    "Rule": f"{TRANSFORM} {RULE}",
    "Slot": "init nonnegative exact dtype shape",
    "Rows": "indices values row_shape to_dense __radd__",
    "MuonDimensionNumbers": "reduction_axis output_axis",
    "slots": "__getitem__ __setitem__ __contains__",
    "leaf": "param size route sum norm normal",
    "selector": "__call__ __invert__ __and__ __or__",
    "schedule": "__call__ __add__ __radd__ __mul__ __rmul__",
    "summary": "stages leaves replicas state_bytes _repr_html_",
    "summary.leaves": "path shape dtype group decayed frozen state_bytes formats",
}


def describe():
    """For each public name its parameters, or `None` if it is not called."""
    found = {name: _parameters(getattr(gradtx, name)) for name in gradtx.__all__}
    for name in gradtx.schedules.__all__:
        found[f"schedules.{name}"] = _parameters(getattr(gradtx.schedules, name))
    for owner, instance in _instances().items():
        for name in MEMBERS[owner].split():
            is_method = inspect.isfunction(inspect.getattr_static(instance, name))
            found[f"{owner}.{name}"] = _parameters(getattr(instance, name)) if is_method else None
    return found


def _instances():
    seen = {}

    class Spy(gradtx.Rule):
        def apply(self, g, slots, scalars, leaf):
            seen.update(slots=slots, leaf=leaf)
            return g

    w, sgd = jnp.ones(2), gradtx.sgd(0.1)
    jax.eval_shape(lambda: Spy().update(w, Spy().init(w), w))
    summary = gradtx.summary(sgd, w)
    return seen | {
        "Transform": sgd,
        "GradientTransformation": gradtx.GradientTransformation(*sgd),
        "MultiSteps": gradtx.MultiSteps(sgd, 2),
        "Rule": chains.Normalized(),
        "Slot": gradtx.Slot(),
        "Rows": chains.rows(),
        "MuonDimensionNumbers": gradtx.MuonDimensionNumbers(),
        "selector": gradtx.select("w"),
        "schedule": gradtx.constant_schedule(1.0),
        "summary": summary,
        "summary.leaves": summary.leaves[0],
    }


def _parameters(function):
    """Each parameter as `[name, kind, default]`. A required one has the default `None`."""
    if not callable(function) or typing.get_origin(function):  # A type for annotations.
        return None
    parameters = inspect.signature(function).parameters.values()
    return [[p.name, p.kind.name, _default(p.default)] for p in parameters]


def _default(value):
    if value is inspect.Parameter.empty:
        return None
    if inspect.isfunction(value):
        return "a function"
    return value.__name__ if isinstance(value, type) else repr(value)
