"""Choosing leaves: by path, by rank, or with any of Optax's masks."""

import copy
import fnmatch
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx._spec.arguments import CountOrZero, Kind, PyTree, wrong_type
from gradtx._spec.errors import Misuse, nearest, sentences
from gradtx._spec.rows import Rows
from gradtx._spec.trees import Tree, is_array, is_hole, longest_prefix
from gradtx._spec.values import Value, constructor


class Selector(Value):
    """A set of leaves. Calling it on a tree gives a tree of booleans."""

    def matches(self, tree: Tree) -> list[bool]:
        raise NotImplementedError

    def __call__(self, params: PyTree) -> PyTree:
        tree = Tree(params)
        pairs = zip(self.matches(tree), tree.values, strict=True)
        return tree.like([None if value is None else match for match, value in pairs])

    def __invert__(self) -> "Selector":
        return none_of(self)

    def __and__(self, other: "Selector") -> "Selector":
        return all_of(self, other) if isinstance(other, Selector) else NotImplemented

    def __or__(self, other: "Selector") -> "Selector":
        return any_of(self, other) if isinstance(other, Selector) else NotImplemented


class Select(Selector):
    patterns: tuple[str, ...]
    min_ndim: int | None

    def matches(self, tree: Tree) -> list[bool]:
        if not self.patterns and self.min_ndim is None:
            raise Misuse(
                "`select` has neither a pattern nor `min_ndim`, so it could mean all leaves or "
                "none. Write `select('*')` for all, or `~select('*')` for none."
            )
        present = [p for p, value in zip(tree.paths, tree.values, strict=True) if value is not None]
        chosen = set() if self.patterns else set(present)
        for pattern in self.patterns:
            found = [path for path in tree.paths if fnmatch.fnmatchcase(path, pattern)]
            if present and not found:
                raise Misuse(
                    f"the pattern {pattern!r} matches no parameter. A pattern covers the whole "
                    f"path, as in '*/bias'. The nearest paths are {nearest(pattern, present)}."
                )
            chosen.update(found)
        return [
            path in chosen and getattr(_dense(value), "ndim", 0) >= (self.min_ndim or 0)
            for path, value in zip(tree.paths, tree.values, strict=True)
        ]


class Combination(Selector):
    operator: str
    operands: tuple[Selector, ...]

    def matches(self, tree: Tree) -> list[bool]:
        columns = zip(*(operand.matches(tree) for operand in self.operands), strict=True)
        combine = all if self.operator == "&" else any
        return [combine(column) != (self.operator == "~") for column in columns]

    def __repr__(self) -> str:
        if self.operator == "~":
            return f"~{self.operands[0]!r}"
        return f"({f' {self.operator} '.join(map(repr, self.operands))})"


class OnLayers(Selector):
    """A mask that sees one layer of each leaf that `layers` selects."""

    mask: Any
    layers: Selector | None

    def matches(self, tree: Tree) -> list[bool]:
        return evaluate(self.mask, one_layer_each(tree, self.layers))


class _Layer(jax.ShapeDtypeStruct):
    """Stands for one layer of an array."""


def one_layer_each(tree: Tree, layers: Selector | None) -> Tree:
    """The tree in which the leaves that `layers` selects have the shape of one layer."""
    if layers is None:
        return tree
    shown = copy.copy(tree)
    shown.values = list(tree.values)
    for at, (x, chosen) in enumerate(zip(tree.values, layers.matches(tree), strict=True)):
        if chosen and is_array(x) and x.shape:
            kind = jax.ShapeDtypeStruct if isinstance(x, jax.ShapeDtypeStruct) else _Layer
            shown.values[at] = kind(x.shape[1:], x.dtype)
    return shown


@constructor
def select(*patterns: str, min_ndim: CountOrZero | None = None) -> Selector:
    """Selects the leaves whose path matches any pattern and whose rank is at least `min_ndim`.

    A path is a leaf's keys joined by `/`. Patterns are globs over the whole path, and `*` crosses
    `/`. One that matches nothing is an error. Selectors combine with `~`, `&` and `|`, and are
    accepted wherever a mask is.

    Examples:
        >>> params = {"embed": jnp.ones((9, 4)), "head": {"w": jnp.ones((4, 9)), "b": jnp.ones(9)}}
        >>> (gradtx.select(min_ndim=2) & ~gradtx.select("embed"))(params)
        {'embed': False, 'head': {'b': False, 'w': True}}
    """
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise wrong_type("select: each pattern", "a string", pattern)
    return Select(patterns, min_ndim)


def _combine(operator: str, operands: tuple[Selector, ...]) -> Selector:
    if not operands or not all(isinstance(operand, Selector) for operand in operands):
        raise wrong_type(f"The operands of {operator}", "selectors", operands)
    return Combination(operator, operands)


# The names of `&`, `|` and `~` in a config.
@constructor
def all_of(*selectors: Selector) -> Selector:
    return _combine("&", selectors)


@constructor
def any_of(*selectors: Selector) -> Selector:
    return _combine("|", selectors)


@constructor
def none_of(*selectors: Selector) -> Selector:
    return _combine("~", selectors if len(selectors) == 1 else (any_of(*selectors),))


def is_function(x: object) -> bool:
    """Tells a function from a tree of settings that is callable, as Equinox modules are."""
    is_leaf = jax.tree_util.all_leaves([x])
    return callable(x) and (is_leaf or isinstance(x, jax.tree_util.Partial))


class MaskKind(Kind):
    def check(self, value: object, where: str) -> Any:
        if is_function(value):
            return value
        strings = [leaf for leaf in jax.tree.leaves(value) if isinstance(leaf, str)]
        if strings or value is None:
            hint = f"such as gradtx.select('*{(strings or ['bias'])[0].lstrip('*')}')"
            expected = f"a tree of booleans, a function or a selector {hint}"
            raise wrong_type(where, expected, strings[0] if strings else None)
        return jax.tree.map(lambda x: x, value)  # A copy, out of reach of later edits.


Mask = Annotated[Any, MaskKind()]


def per_position(settings: Any, tree: Tree, what: str) -> list[Any]:
    """Spreads a tree of settings, a prefix of one, or a function that makes one, over `tree`."""
    if all(value is None for value in tree.values):
        return [None] * len(tree.values)
    given = Tree(settings(for_functions(tree)) if is_function(settings) else settings)
    found = dict(zip(given.keys, given.values, strict=True))
    above = [longest_prefix(keys, found) for keys in tree.keys]
    missing = [
        path
        for path, keys, value in zip(tree.paths, above, tree.values, strict=True)
        if keys is None and is_array(value)
    ]
    used, known = set(above), dict.fromkeys(tree.keys)
    extra = [
        path
        for path, keys in zip(given.paths, given.keys, strict=True)
        if keys not in used and longest_prefix(keys, known) is None
    ]
    if missing or extra:
        raise Misuse(
            f"{what} does not fit the parameters."
            + sentences({"It leaves out": missing, "There is no parameter": extra})
        )
    pairs = zip(above, tree.nodes, strict=True)
    return [None if keys is None or is_hole(node) else found[keys] for keys, node in pairs]


def evaluate(mask: Any, tree: Tree) -> list[bool]:
    """Whether `mask` chooses each position. No mask chooses all."""
    if mask is None:
        return [True] * len(tree.values)
    if isinstance(mask, Selector):
        return mask.matches(tree)
    flags = per_position(mask, tree, "the mask")
    for flag, path in zip(flags, tree.paths, strict=True):
        if isinstance(flag, jax.core.Tracer | str) or np.size(flag) != 1:
            raise Misuse(f"the mask must hold one concrete boolean for {path!r}, not {flag!r}.")
    return [bool(flag) for flag in flags]


def for_functions(tree: Tree) -> PyTree:
    """The parameters as a user's function gets them. It may ask whether a layer is an array."""
    return tree.like(
        [jnp.zeros_like(x) if isinstance(x, _Layer) else _dense(x) for x in tree.values]
    )


def _dense(value: object) -> Any:
    """Without parameters, `Rows` stand for a table of which only the rank is known."""
    if isinstance(value, Rows):
        return jax.ShapeDtypeStruct((value.indices.size, *value.row_shape), value.values.dtype)
    return value
