"""Running a traced function again, with some of its equations handled in another way."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal

from gradtx._spec import compat

Handler = Callable[[JaxprEqn, list[Any]], Sequence[Any]]
"""Gives an equation's outputs from its inputs. `bind` is the one that changes nothing."""

Extra = TypeVar("Extra")

# The primitives that only call a body, and the parameter that holds it.
_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr"} | dict.fromkeys(compat.CHECKPOINTS, "jaxpr")


def evaluate(body: Any, inputs: Sequence[Any], handle: Handler) -> list[Any]:
    """The outputs of a jaxpr, closed or not. Values may be any objects that `handle` knows."""
    jaxpr = getattr(body, "jaxpr", body)
    env = dict(zip(jaxpr.constvars, getattr(body, "consts", ()), strict=True))
    env |= zip(jaxpr.invars, inputs, strict=True)

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else env[atom]

    for eqn in jaxpr.eqns:
        outputs = replay(eqn, [read(atom) for atom in eqn.invars], handle)
        env |= zip(eqn.outvars, outputs, strict=True)
    return [read(atom) for atom in jaxpr.outvars]


def bind(eqn: JaxprEqn, args: Sequence[Any]) -> list[Any]:
    """Runs an equation as it was traced."""
    outputs = compat.bind(eqn.primitive, args, eqn.params)
    return list(outputs) if eqn.primitive.multiple_results else [outputs]


def replay(eqn: JaxprEqn, args: list[Any], handle: Handler = bind) -> Sequence[Any]:
    """Handles an equation so that profiles and errors point at the user's scopes and lines."""
    scopes = source_info_util.current_name_stack() + eqn.source_info.name_stack
    origin = source_info_util.user_context(eqn.source_info.traceback, name_stack=scopes)
    with origin, eqn.ctx.manager:
        return handle(eqn, args)


def is_call(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in _CALLS


def enter_call(
    eqn: JaxprEqn, args: list[Any], run: Callable[[Any, list[Any]], tuple[list[Any], Extra]]
) -> tuple[list[Any], Extra]:
    """Replaces a call with `run(body, args)`, and keeps its rematerialisation or its shardings.

    `run` returns the body's outputs and anything else that it has computed, all as pytrees. It may
    be traced on its own, so no array may leave it in any other way.
    """
    params = eqn.params
    body = params[_CALLS[eqn.primitive.name]]
    if eqn.primitive.name in compat.CHECKPOINTS:
        # JAX allows a flag for each input, but `run` may have other inputs than the body has.
        prevent_cse = any(jax.tree.leaves(params["prevent_cse"]))
        checkpointed = jax.checkpoint(
            lambda: run(body, args), prevent_cse=prevent_cse, policy=params["policy"]
        )
        return checkpointed()
    outputs, extra = run(body, _constrained(args, params.get("in_shardings")))
    return _constrained(outputs, params.get("out_shardings")), extra


def _constrained(values: list[Any], shardings: Sequence[Any] | None) -> list[Any]:
    """The values, with those shardings that the user gave to a `jit`."""

    def constrain(value: object, sharding: Any) -> Any:
        # On Explicit axes the sharding is part of the type, and a constraint is refused.
        if isinstance(sharding, jax.NamedSharding) and not sharding.mesh.explicit_axes:
            return lax.with_sharding_constraint(value, sharding)
        return value

    return values if shardings is None else list(map(constrain, values, shardings))


def flops(jaxpr: Any) -> float:
    """Roughly the arithmetic in a jaxpr. A branch counts as its largest case, and a loop once."""
    total = 0.0
    for eqn in jaxpr.eqns:
        size = sum(math.prod(getattr(x.aval, "shape", ())) for x in eqn.outvars)
        if eqn.primitive.name == "dot_general":
            (contracted, _), _ = eqn.params["dimension_numbers"]
            size *= 2 * math.prod(eqn.invars[0].aval.shape[axis] for axis in contracted)
        inner = list(map(flops, compat.jaxprs_in_params(eqn.params)))
        total += max(inner) * eqn.params.get("length", 1) if inner else size
    return total
