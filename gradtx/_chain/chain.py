"""Composing transforms. A chain is a flat list of links, so nesting makes no difference."""

import functools
from collections.abc import Hashable, Iterable
from typing import Any

from gradtx._chain.conflicts import check_conflicts
from gradtx._chain.foreign import GradientTransformation
from gradtx._chain.program import Link
from gradtx._chain.rule import Rule
from gradtx._chain.stage import Stage, Wrapper
from gradtx._chain.transform import Transform
from gradtx._spec.values import Value, constructor


class Chain(Transform):
    links: tuple[Link, ...]

    def _links(self) -> tuple[Link, ...]:
        return self.links

    @functools.cached_property
    def _key(self) -> Hashable:
        return tuple((link.stage, link.name, link.span) for link in self.links)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Chain) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


class Recipe(Chain):
    """A chain that users know by one name, such as `adamw`, which messages then use."""

    def _links(self) -> tuple[Link, ...]:
        return tuple(link._replace(origin=self._title) for link in self.links)


def as_transform(tx: Any, where: str) -> Transform:
    """`tx` itself, or a transform that wraps it if it is a foreign pair."""
    if isinstance(tx, Transform):
        return tx
    if not isinstance(tx, type):
        if isinstance(behind := getattr(tx, "_transform", None), Transform):
            return behind  # It has the class of one of Optax's, and runs on our engine.
        is_pair = isinstance(tx, tuple) and len(tx) == 2
        init, update = tx if is_pair else (getattr(tx, k, None) for k in ("init", "update"))
        if callable(init) and callable(update):
            return GradientTransformation(init, update)
    if callable(tx) and not isinstance(tx, Value):
        name = getattr(tx, "__name__", None) or repr(tx)
        raise TypeError(f"{where}: `{name}` has not been called. Write `{name}(...)`.")
    message = f"{where}: expected a transform or an (init, update) pair, not {tx!r}."
    if isinstance(tx, list | tuple):
        message += " Pass the stages one by one: `chain(*stages)`."
    raise TypeError(message)


def links_of(parts: Iterable[object], where: str = "chain") -> tuple[Link, ...]:
    return tuple(link for part in parts for link in as_transform(part, where)._links())


def recipe(*parts: Transform | None) -> Transform:
    """The parts that are not `None`, in order, for a constructor to return."""
    return Recipe(links_of(part for part in parts if part is not None))


def scoped(wrapper: Wrapper, inner: object, where: str) -> tuple[Link, ...]:
    """Links in which `wrapper` governs `inner`, and neither governs what may follow."""
    links = (Link(wrapper, origin=where), *links_of([inner], where))
    spans = [len(links) - 1 - i if link.span is None else link.span for i, link in enumerate(links)]
    return checked(
        link._replace(span=span) if link.stage.governs else link
        for link, span in zip(links, spans, strict=True)
    ).links


def checked(links: Iterable[Link]) -> Chain:
    result = Chain(tuple(links))
    check_conflicts(result._program)
    return result


@constructor
def chain(*args: Any) -> Transform:
    """Applies transforms to the gradient in order. A wrapper controls all the stages after it.

    Any `(init, update)` pair, such as one of Optax's, may stand among them. The state is a flat
    dict by stage name, in which a repeated name gets the suffix `_2`, `_3` and so on.

    Examples:
        >>> tx = gradtx.chain(gradtx.clip_by_global_norm(1.0), gradtx.adam(1e-3))
        >>> tx
        chain(clip_by_global_norm(max_norm=1.0), adam(learning_rate=0.001))
        >>> list(tx.init(jnp.ones(3)))
        ['clip_by_global_norm', 'adam', 'learning_rate']
    """
    return checked(links_of(args))


@constructor
def named_chain(*args: tuple[str, Any]) -> Transform:
    """A `chain` of `(name, transform)` pairs, whose state has those names.

    If a transform has several stages, the first one with slots takes the name, and the others
    take it as a prefix.

    Examples:
        >>> list(gradtx.named_chain(("main", gradtx.adam(1e-3))).init(jnp.ones(3)))
        ['main', 'main_learning_rate']
    """
    named = []
    for pair in args:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise TypeError(f"named_chain: expected (name, transform) pairs, not {pair!r}.")
        name, tx = pair[0], as_transform(pair[1], "named_chain")
        nodes = list(tx._program.walk())
        main = min(nodes, key=lambda node: _rank(node.stage), default=None)
        for link, node in zip(tx._links(), nodes, strict=True):
            named.append(link._replace(name=name if node is main else f"{name}_{node.name}"))
    return checked(named)


@constructor
def identity() -> Transform:
    """Passes gradients through unchanged."""
    return Chain(())


def _rank(stage: Stage) -> tuple[bool, bool]:
    return not (isinstance(stage, Rule) and stage.slots()), stage.stateless
