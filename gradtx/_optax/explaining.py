"""Saying which parts of an optimizer run on gradtx, and why the others do not."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import jax

from gradtx._chain.chain import as_transform
from gradtx._chain.foreign import Foreign, GradientTransformation
from gradtx._chain.plans import over_arrays
from gradtx._chain.transform import Transform
from gradtx._optax.adapter import Adapter, Declined, Part, suits_engine
from gradtx._optax.combinators import MultiSteps
from gradtx._spec.arguments import PyTree

_FOREIGN = (
    "gradtx did not build it. Either gradtx lacks it, or it comes from an `optax` that has not "
    "been swapped. Any part inside it may still be gradtx's"
)
_UNSUITED = "the parameters have no floats, or differ between the devices of a map"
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


def explain(tx: Any, params: PyTree = None, **extra: Any) -> Parts:
    """Which parts of an optimizer run on gradtx and which on Optax, and why. Print the result.

    Args:
        params: With them, it also traces an update, to see whether gradtx takes these leaves.
        extra: The keywords that this update needs, other than `value`.

    Returns:
        A list that has each part's `name`, `runs_on` ("gradtx" or "Optax"), `why` and `depth`.

    Examples:
        >>> from gradtx import optax
        >>> print(optax.explain(optax.chain(optax.clip(1.0), optax.adam(1e-3))))
        chain: gradtx
          clip: gradtx
          adam: gradtx
    """
    own = as_transform(tx, "gradtx.optax.explain")
    declined: list[Declined] = []
    if params is not None:

        def update(params: PyTree) -> None:
            own.update(params, own.init(params), params, **{"value": 1.0} | extra)

        with warnings.catch_warnings(record=True, action="always") as caught:
            jax.eval_shape(*over_arrays(update, params))
        declined = [x.message for x in caught if isinstance(x.message, Declined)]
    unsuited = "" if params is None or suits_engine(params) else _UNSUITED

    def why_not(part: Part) -> str:
        if not part.uses_engine:
            return _JOINED
        reasons = (x.why for x in declined if x.part is part)
        return "" if part.is_ours else unsuited or next(reasons, "")

    return Parts(_parts(own, 0, why_not))


def _parts(tx: Any, depth: int, why_not: Callable[[Part], str]) -> Iterator[PartOfOptimizer]:
    name, why, inner = _described(as_transform(tx, "gradtx.optax.explain"), why_not)
    yield PartOfOptimizer(name, "Optax" if why else "gradtx", why, depth)
    for part in inner:
        yield from _parts(part, depth + 1, why_not)


def _described(tx: Transform, why_not: Callable[[Part], str]) -> tuple[str, str, Sequence[Any]]:
    """A transform's name, why it runs on Optax if it does, and the transforms inside it."""
    if isinstance(tx, Adapter):
        return tx.title, why_not(tx.part), tx.part.inner
    if tx._shows_stages:
        stages = [node.stage for node in tx._program.everything()]
        return tx._title, "", [(x.init_fn, x.update_fn) for x in stages if isinstance(x, Foreign)]
    stage = cast(GradientTransformation, tx).stage
    update = stage.update_fn
    owner = getattr(update, "__self__", None)  # The pair may have been taken apart.
    if isinstance(owner, MultiSteps) and type(owner).update is MultiSteps.update:
        return _described(as_transform(owner._pair, "explain"), why_not)
    if isinstance(owner, Transform):
        return _described(owner, why_not)
    return getattr(update, "left_to_optax", (stage.maker or repr(update), _FOREIGN, ()))
