"""Reading what `track_norms` has recorded."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from gradtx._inspect.containers import state_in
from gradtx._spec.arguments import Count, Flag, check_argument
from gradtx._spec.trees import Tree, is_array, unbox
from gradtx._wrappers.tracking import KINDS, SKIPPED


def leaf_metrics(state: Any, flat: bool = False) -> dict[str, Any]:
    """The norms that `track_norms` recorded at the last step. It works under `jit`.

    Args:
        state: The optimizer's state, or what holds it as `opt_state`.
        flat: Give one scalar a key, as TensorBoard and W&B take them: `"grad_norm/<path>"`, and for
            each layer of a stacked leaf `"grad_norm/<path>/<layer>"`.

    Returns:
        `{path: {"grad_norm", "update_norm", "param_norm"}}`. A stacked leaf's norms are vectors.
    """
    flat = check_argument(Flag, flat, "leaf_metrics: `flat`")
    found: dict[str, Any] = {}
    for own in _records(state, "leaf_metrics"):
        for path, name, layer, x in _entries(own, by_layer=flat):
            if flat:
                parts = name, path, "" if layer is None else str(layer)
                _put(found, "/".join(filter(None, parts)), x)
            else:
                _put(found.setdefault(path, {}), name, x, path)
    return found


def _put(found: dict[str, Any], key: str, x: object, path: str | None = None) -> None:
    if key in found:
        raise ValueError(
            f"leaf_metrics: {path or key!r} is recorded twice. Keep one track_norms for each leaf, "
            "and give the leaves paths that differ."
        )
    found[key] = x


class _Row(NamedTuple):
    title: str
    grad_norm: float
    update_norm: float
    param_norm: float

    @property
    def broken(self) -> list[str]:
        pairs = zip(("parameter", "gradient", "update"), (self[3], self[1], self[2]), strict=True)
        return [word for word, x in pairs if not math.isfinite(x)]


def worst_leaves(state: Any, count: int = 5) -> str:
    """Prints in words which leaves or layers did worst at the last step, and returns that text.

    First come those that are not finite: parameters, then gradients, then updates. The others
    follow by the size of their gradients. It needs `track_norms`, and works outside `jit`.

    Examples:
        >>> tx = gradtx.chain(gradtx.skip_nonfinite(), gradtx.track_norms(), gradtx.sgd(0.5))
        >>> w = {"body": jnp.ones(4), "head": jnp.ones(4)}
        >>> _, state = tx.step(w | {"head": jnp.full(4, jnp.inf)}, tx.init(w), w)
        >>> _ = gradtx.worst_leaves(state, 1)
        The last step was skipped. 1 of 2 gradients is not finite. The worst:
          head: the gradient is infinite; the parameter's norm is 2
    """
    count = check_argument(Count, count, "worst_leaves: `count`")
    rows, skipped = list[_Row](), False
    for own in _records(state, "worst_leaves"):
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(own)):
            raise ValueError("worst_leaves: call it outside `jit`. `leaf_metrics` works inside.")
        own = jax.tree.map(np.asarray, dict(own))
        norms: dict[str, dict[str, float]] = {}
        for path, name, layer, x in _entries(own, by_layer=True):
            if not np.array_equal(x, np.broadcast_to(x.flat[0], x.shape), equal_nan=True):
                raise ValueError("worst_leaves: the state holds several runs. Pass one of them.")
            title = (path or "the parameter") + ("" if layer is None else f", layer {layer}")
            norms.setdefault(title, {})[name] = float(x.flat[0])
        rows += [_Row(title, **x) for title, x in norms.items()]
        skipped |= bool(np.any(unbox(own[SKIPPED])))
    rows.sort(key=_badness, reverse=True)
    bad = sum("gradient" in row.broken for row in rows)
    heading = "The last step was skipped. " * skipped
    heading += f"{bad} of {len(rows)} gradients {'is' if bad == 1 else 'are'} not finite. " * (
        bad > 0
    )
    total = sum(row.grad_norm**2 for row in rows)
    text = "\n".join([heading + "The worst:", *(_in_words(row, total) for row in rows[:count])])
    print(text)
    return text


def _badness(row: _Row) -> tuple[Any, ...]:
    broken = [word in row.broken for word in ("parameter", "gradient", "update")]
    # An infinity is where an overflow began, and a NaN often what became of it.
    return *broken, -1 if math.isnan(row.grad_norm) else row.grad_norm


def _in_words(row: _Row, total: float) -> str:
    def size(word: str, x: float) -> str:
        if math.isfinite(x):
            return f"the {word}'s norm is {x:.3g}"
        return f"the {word} " + ("has a NaN" if math.isnan(x) else "is infinite")

    parts = [size("gradient", row.grad_norm)]
    if 0 < total < math.inf:
        parts[0] += f" ({row.grad_norm**2 / total:.0%} of the squared total)"
    if row.update_norm:
        parts.append(size("update", row.update_norm))
    return f"  {row.title}: " + "; ".join([*parts, size("parameter", row.param_norm)])


def _entries(own: Mapping[str, Any], by_layer: bool) -> Iterator[tuple[str, str, int | None, Any]]:
    """Each norm's path, name, layer and value. Axes from `pmap` or `vmap` stay as they are."""
    mapped = np.ndim(unbox(own[SKIPPED]))
    for kind in KINDS:
        tree, name = Tree(own[kind]), kind.removesuffix("s")
        for path, x in zip(tree.paths, tree.values, strict=True):
            if is_array(x) and by_layer and x.ndim > mapped:
                yield from ((path, name, i, x[..., i]) for i in range(x.shape[-1]))
            elif is_array(x):
                yield path, name, None, x


def _records(state: Any, caller: str) -> list[Mapping[str, Any]]:
    def find(node: object) -> Iterator[Mapping[str, Any]]:
        if isinstance(node, Mapping) and SKIPPED in node:
            yield node
        elif isinstance(node, Mapping | tuple | list):
            for key in node if isinstance(node, Mapping) else range(len(node)):
                yield from find(node[key])

    if not (found := list(find(state_in(state)))):
        raise ValueError(
            f"{caller}: this {type(state).__name__} holds no norms. Add `gradtx.track_norms()` to "
            "the chain, and pass its state."
        )
    return found
