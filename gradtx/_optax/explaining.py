"""Saying which parts of an optimizer run on gradtx, and why the others do not."""

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from gradtx._chain.chain import as_transform
from gradtx._chain.foreign import Foreign
from gradtx._chain.plans import over_arrays
from gradtx._optax.adapter import DECLINED, Adapter, DropIn, suits_engine
from gradtx._optax.combinators import MultiSteps
from gradtx._spec.arguments import PyTree

_FOREIGN = (
    "gradtx did not build it. Either gradtx lacks it, or it comes from an `optax` that has not "
    "been swapped. Any part inside it may still be gradtx's"
)
_JOINED = "it has a part of Optax's, so Optax passes the updates from part to part"


class PartOfOptimizer(NamedTuple):
    name: str
    runs_on: str
    """"gradtx" or "Optax"."""
    why: str = ""
    """Why it runs on Optax."""
    depth: int = 0
    """How many parts it is inside."""


class Parts(list[PartOfOptimizer]):
    def __str__(self) -> str:
        lines = (f"{'  ' * x.depth}{x.name}: {x.runs_on}{x.why and f' ({x.why})'}" for x in self)
        return "\n".join(lines)


def explain(tx: Any, params: PyTree = None) -> Parts:
    """Which parts of an optimizer run on gradtx and which on Optax, and why. Print the result.

    Args:
        params: With them, it also traces an update, to see whether gradtx takes these leaves.

    Returns:
        A list that has each part's `name`, `runs_on` ("gradtx" or "Optax"), `why` and `depth`.

    Examples:
        >>> from gradtx import optax
        >>> print(optax.explain(optax.chain(optax.clip(1.0), optax.adam(1e-3))))
        chain: gradtx
          clip: gradtx
          adam: gradtx
    """
    as_transform(tx, "gradtx.optax.explain")
    return Parts(_parts(tx, 0, {} if params is None else _declined(tx, params)))


def _parts(tx: Any, depth: int, declined: dict[str, str]) -> Iterator[PartOfOptimizer]:
    own = as_transform(tx, "gradtx.optax.explain")
    if isinstance(tx, MultiSteps) and (tx._transform or not tx._pair._transform):
        tx = tx._pair
    inner = tx.inner if isinstance(tx, DropIn) else ()
    if isinstance(own, Adapter):
        name = own.title
        why = declined.get(name, declined.get("", "")) if own.part.uses_engine else _JOINED
    elif isinstance(tx, DropIn) and tx.why_optax:
        name, why = tx.title, tx.why_optax
    elif own._shows_stages:
        name, why = own._title, ""
        stages = [node.stage for node in own._program.everything()]
        inner = [(x.init_fn, x.update_fn) for x in stages if isinstance(x, Foreign)]
    else:
        name, why = own._links()[0].origin or type(tx).__name__, _FOREIGN
    yield PartOfOptimizer(name, "Optax" if why else "gradtx", why, depth)
    for part in inner:
        yield from _parts(part, depth + 1, declined)


def _declined(tx: Any, params: PyTree) -> dict[str, str]:
    """By name, the parts that leave an update of `params` to Optax, and why. "" is for all."""
    if not suits_engine(params):
        return {"": "the parameters have no floats, or differ between the devices of a map"}
    own = as_transform(tx, "gradtx.optax.explain")
    with warnings.catch_warnings(record=True, action="always") as caught:
        jax.eval_shape(*over_arrays(lambda p: own.update(p, own.init(p), p, value=1.0), params))
    messages = [str(x.message).partition(DECLINED) for x in caught]
    return {name: why for name, is_declined, why in messages if is_declined}
