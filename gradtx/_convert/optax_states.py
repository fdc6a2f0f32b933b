"""Converting an Optax state. Its classes are known by name, so Optax is never imported."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from gradtx._chain.foreign import Foreign
from gradtx._chain.rule import Rule
from gradtx._chain.transform import Transform
from gradtx._checkpoint.index import plain
from gradtx._checkpoint.matching import Pair, best_pairs, overlap
from gradtx._checkpoint.names import spell, spell_path
from gradtx._convert.draft import Draft
from gradtx._convert.optax_order import Place, check_order
from gradtx._inspect.optax_table import COUNTERS, INJECTIONS, INNER, PARTITIONS, TABLE, classes_of
from gradtx._spec.arguments import PyTree
from gradtx._spec.errors import Misuse, blaming, listing, warn
from gradtx._spec.trees import Tree, is_array, unbox

# These may be left behind, as stages without slots may in a checkpoint.
_LIGHT = (*COUNTERS, *INJECTIONS, "ApplyIfFiniteState", "ZeroNansState")


@dataclasses.dataclass(eq=False)
class _Piece:
    """One transform's state, without those that it wraps."""

    kind: str
    labels: tuple[Any, ...]
    fields: dict[str, Any]
    place: Place
    inner: Any
    """The states that it wraps."""

    @property
    def count(self) -> int | None:
        """The number of steps that the optimizer has taken, if this tells."""
        entries = TABLE[self.kind].scalars(self.fields)
        return next((_whole(entries[x]) for x in ("count", "windows") if x in entries), None)


def from_optax(
    tx: Transform,
    optax_state: PyTree,
    params: PyTree,
    like: PyTree = None,
    partial: bool = False,
    *,
    step: int | None = None,
) -> PyTree:
    """The state in which `tx` carries on from where the same Optax optimizer has got to.

    Optax keeps Adam, Adamax, RAdam and Yogi in one class, so a mix-up among those goes unnoticed.
    `like` and `partial` are as in `import_state`.

    Args:
        optax_state: One copy of the state, in Optax's own classes.
        step: The number of steps taken. Needed for a schedule, if the state has no count.

    Examples:
        >>> import optax
        >>> old, w = optax.adam(0.1), jnp.ones(2)
        >>> _, state = old.update(w, old.init(w))
        >>> print(gradtx.metrics(gradtx.from_optax(gradtx.adam(0.1), state, w))["step"])
        1
    """
    with blaming("from_optax"):
        draft = Draft("from_optax", tx, params, like, partial, step)
        pieces = list(_pieces(optax_state, (), Place(), draft, _foreign_stages(draft)))
        sources = _match(draft, pieces)
        check_order(draft, {stage: piece.place for stage, piece in sources.items()})
        for stage in draft.index.stages:
            count = None
            if piece := sources.get(stage):
                count = piece.count
                _convert(draft, stage, piece)
            steps = _steps(pieces, _labels(draft, stage))
            draft.put_count(stage, steps if count is None else count)
        unused = [piece for piece in pieces if piece not in sources.values()]
        left = [
            x.kind + "".join(f" in {y!r}" for y in x.labels) for x in unused if x.kind not in _LIGHT
        ]
        if left and not partial:
            raise Misuse(
                f"the optimizer has no stage for Optax's {', '.join(left)}. Its stages are "
                f"{listing(draft.index.stages, 20)}. An Optax transform that gradtx lacks can "
                "stand in the chain as it is, and `partial=True` drops its state."
            )
        if left:
            warn(f"Dropped: Optax's {', '.join(left)}.")
        return draft.finish()


def _match(draft: Draft, pieces: list[_Piece]) -> dict[str, _Piece]:
    """For each of our stages, the piece of its class that has the most in common with it."""
    index, roles = draft.index, {role.name: role for role in draft.roles}
    entries: dict[str, set[str]] = {stage: set() for stage in index.stages}
    for name, (site, _) in draft.sites.items():
        entries[site.stage].add(name.removeprefix(f"{site.stage}/"))

    def fit(piece: _Piece, stage: str) -> tuple[float, ...] | None:
        node, role = index.stages[stage], roles[stage]
        classes = classes_of(role.kind) or (COUNTERS if node.stage.has_schedule else ())
        if piece.kind not in classes or piece.labels != _labels(draft, stage):
            return None
        shared = 0.0
        if role.builds:
            shared = overlap(set(_hyperparams(piece)), entries[stage] - {"count"})
            theirs = {x for x in _classes(piece.inner) if x in TABLE and x not in _LIGHT}
            ours = {x for kind in role.builds for x in classes_of(kind)}
            if not shared or (theirs and "foreign" not in role.builds and theirs.isdisjoint(ours)):
                return None
        leaves = _leaves([piece.fields, piece.inner], index.trained)
        return overlap(leaves, role.leaves), shared, piece.place.windows == role.windows

    sources = {}
    for pair in best_pairs(pieces, list(index.stages), fit):
        sources[pair.new] = pair.old
        if roles[pair.new].builds and _is_a_guess(draft, pair):
            warn(
                f"Optax's state does not show which `inject_hyperparams` is {pair.new!r}, so they "
                "are taken in order. Check the values in the result if the chain has been edited."
            )
    return sources


def _is_a_guess(draft: Draft, pair: Pair) -> bool:
    """Whether another pairing fits as well, and this one changes an injected value."""
    if not (pair.old_rivals or pair.new_rivals):
        return False
    for field, value in _hyperparams(pair.old).items():
        if found := draft.sites.get(f"{pair.new}/{field}"):
            site, i = found
            others = [_hyperparams(rival).get(field) for rival in pair.old_rivals]
            matters = len(others) < len(pair.new_rivals) or any(np.any(x != value) for x in others)
            if matters and np.any(site.first(i) != value):
                return True
    return False


def _labels(draft: Draft, stage: str) -> tuple[Any, ...]:
    return draft.index.scopes[stage[: stage.rfind("/") + 1]]


def _hyperparams(piece: _Piece) -> dict[str, Any]:
    return {f"hyperparams.{spell(k)}": unbox(v) for k, v in piece.fields["hyperparams"].items()}


def _classes(x: Any) -> Iterator[str]:
    """The names of the classes of all the states in `x`."""
    if isinstance(x, tuple | list | Mapping):
        yield type(x).__name__
        for inner in x.values() if isinstance(x, Mapping) else x:
            yield from _classes(inner)


def _leaves(x: PyTree, paths: frozenset[str]) -> set[str]:
    """The parameters for which `x` has a slot. Under `masked`, only the chosen ones have any."""
    parts = [name.split("/") for name in _arrays(x)]
    return {"/".join(keys[i:]) for keys in parts for i in range(len(keys))} & paths


def _pieces(
    x: Any, labels: tuple[Any, ...], place: Place, draft: Draft, foreign: dict[str, list[str]]
) -> Iterator[_Piece]:
    """The states in `x`, outside in. What a foreign stage of ours keeps goes straight to it."""
    kind, fields = type(x).__name__, x._asdict() if hasattr(x, "_asdict") else {}
    if not jax.tree.leaves(x):
        return
    if stage := _claimant(x, draft, foreign):
        _put_tree(draft, stage, x)
    elif kind in PARTITIONS:
        for label, inner in x.inner_states.items():
            yield from _pieces(inner, (*labels, label), place, draft, foreign)
    elif fields:
        own = {k: unbox(v) for k, v in fields.items() if k not in INNER}
        wrapped = [fields[name] for name in INNER if name in fields]
        if kind != "MaskedState":
            yield _Piece(kind, labels, own, place, wrapped)
        if kind == "MultiStepsState":
            place = place._replace(windows=place.windows + 1)
        for inner in wrapped:
            yield from _pieces(inner, labels, place, draft, foreign)
    elif isinstance(x, Mapping):  # JAX sorts a dict, so its order says nothing.
        for inner in x.values():
            yield from _pieces(inner, labels, place.inside(x, None), draft, foreign)
    elif isinstance(x, tuple | list):
        for i, inner in enumerate(x):
            yield from _pieces(inner, labels, place.inside(x, i), draft, foreign)
    else:
        raise Misuse(
            f"expected an Optax state, which is made of named tuples, but found a bare {kind} in "
            "it. Restore a saved one into its optimizer's `init(params)` first. The order of the "
            "arguments is (tx, optax_state, params)."
        )


def _foreign_stages(draft: Draft) -> dict[str, list[str]]:
    """Our foreign stages, each with the classes of the states that belong to stages before it."""
    found = {}
    for i, role in enumerate(draft.roles):
        if role.name and isinstance(draft.index.stages[role.name].stage, Foreign):
            earlier = [x for x in draft.roles[:i] if x.leaves == role.leaves]
            found[role.name] = [name for x in earlier for name in classes_of(x.kind)]
    return found


def _claimant(x: Any, draft: Draft, foreign: dict[str, list[str]]) -> str | None:
    """The foreign stage whose state `x` is, which is then taken out of `foreign`."""
    fitting = [stage for stage in foreign if _is_state_of(stage, x, draft)]
    kind = type(x).__name__
    if fitting and kind not in foreign[fitting[0]]:
        del foreign[fitting[0]]
        return fitting[0]
    for stage in fitting:
        if kind in foreign[stage]:
            foreign[stage].remove(kind)
    return None


def _is_state_of(stage: str, x: Any, draft: Draft) -> bool:
    names = {name for name, (site, _) in draft.sites.items() if site.stage == stage}
    return names == {f"{stage}/{path}" for path in _arrays(x)}


def _steps(pieces: list[_Piece], labels: tuple[Any, ...]) -> int | None:
    """The smallest count in the group, or failing that anywhere."""
    counted = [x for x in pieces if x.kind in TABLE and x.count is not None]
    near = [x for x in counted if x.labels == labels] or counted
    return min((x.count for x in near if x.count is not None), default=None)


def _convert(draft: Draft, stage: str, piece: _Piece) -> None:
    own: Any = draft.index.stages[stage].stage
    scalars, slots = _entries(piece, own)
    for name, value in scalars.items():
        if f"{stage}/{name}" in draft.sites:
            draft.put(f"{stage}/{name}", value)
    if piece.kind == "AddNoiseState":
        draft.put_fresh(f"{stage}/rng_key")  # The noise is as strong, but another stream.
    for slot, tree in slots.items():
        for path, x in _arrays(tree).items():
            name = f"{stage}/{slot}/{path}"
            if name in draft.sites or not TABLE[piece.kind].is_filler(x):
                draft.put(name, x)


def _entries(piece: _Piece, own: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The scalars and the slots of a piece, as the stage `own` has them."""
    if piece.kind in INJECTIONS:
        return _hyperparams(piece), {}
    entries = TABLE[piece.kind].entries(piece.fields, own)
    if piece.kind == "MultiStepsState":
        sums = entries.pop("sum")
        return entries, {"sum": sums} if own.holds_gradients or entries["mini_step"] else {}
    if not isinstance(own, Rule):
        return entries, {}
    # A centered RMSProp's mean must not be dropped unseen.
    names = {*own.slots(), "mu"} if own.name == "rmsprop" else own.slots()
    slots = {name: entries.pop(name) for name in names if name in entries}
    return entries, slots


def _put_tree(draft: Draft, prefix: str, tree: PyTree) -> None:
    for path, x in _arrays(tree).items():
        draft.put(f"{prefix}/{path}", x)


def _arrays(x: PyTree) -> dict[str, Any]:
    tree = Tree(x)
    pairs = zip(tree.keys, map(plain, tree.values), strict=True)
    return {spell_path(keys): value for keys, value in pairs if is_array(value)}


def _whole(count: Any) -> int:
    if np.ndim(count):
        raise Misuse(f"a count has shape {np.shape(count)}. Pass one replica's copy of the state.")
    return int(count)
