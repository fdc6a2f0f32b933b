"""The reader of an Optax state."""

import dataclasses
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import numpy as np

from gradtx._chain.chain import as_transform
from gradtx._chain.rule import Rule
from gradtx._chain.stage import Stage
from gradtx._chain.traits import Trait
from gradtx._chain.transform import Transform
from gradtx._checkpoint.entries import StageEntries, plain
from gradtx._checkpoint.names import paths_in, spell, spell_path
from gradtx._checkpoint.records import slot_units
from gradtx._checkpoint.restore import frozen_paths
from gradtx._checkpoint.table import as_users_see_it
from gradtx._checkpoint.units import around
from gradtx._convert.draft import Draft
from gradtx._convert.optax_structure import Position, positions_under_optax, walk
from gradtx._inspect.optax_table import COUNTERS, INJECTIONS, TABLE, classes_of, kind_of, own_fields
from gradtx._spec.arguments import PyTree
from gradtx._spec.errors import Misuse, blaming, quoted, warn
from gradtx._spec.trees import Tree, is_array, unbox
from gradtx._spec.values import CONSTRUCTORS

# These may be left behind, as stages without slots may in a checkpoint.
_LIGHT = (*COUNTERS, "ApplyIfFiniteState", "ZeroNansState")


@dataclasses.dataclass(eq=False)
class _Piece:
    """One transform's state."""

    state: Any
    at: Position

    @property
    def kind(self) -> str:
        return kind_of(self.state)

    @functools.cached_property
    def fields(self) -> dict[str, Any]:
        """Without the states that it wraps."""
        return {name: unbox(x) for name, x in own_fields(self.state).items()}

    @property
    def count(self) -> int | None:
        """The number of steps that the optimizer has taken, if this tells."""
        entries = TABLE[self.kind].scalars(self.fields) if self.kind in TABLE else {}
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
        tx = as_transform(tx, "from_optax")
        draft = Draft("from_optax", as_users_see_it(tx), params, like, partial, step)
        pieces = _pieces(optax_state, draft)
        sources = _match(draft, pieces)
        _check_positions(draft, sources)
        for name, stage in draft.table.stages.items():
            count = None
            if piece := sources.get(name):
                count = piece.count
                _convert(draft, stage, piece)
            draft.put_count(name, _steps(pieces, stage) if count is None else count)
        unused = [piece for piece in pieces if piece not in sources.values()]
        left = [loss for piece in unused for loss in _losses(piece, draft.table.tx)]
        if left and not partial:
            raise Misuse(
                f"the optimizer has no stage for Optax's {', '.join(left)}. Its stages are "
                f"{quoted(draft.table.stages, 20)}. An Optax transform that gradtx lacks can "
                "stand in the chain as it is, and `partial=True` drops its state."
            )
        if left:
            warn(f"Dropped: Optax's {', '.join(left)}.")
        return draft.finish()


def _pieces(state: PyTree, draft: Draft) -> list[_Piece]:
    """The states that hold anything, outside in. A foreign stage of ours is given its own whole."""
    stages = list(draft.table.stages.values())
    # For each foreign stage, the classes of the states that belong to our stages before it.
    waiting = {
        stage.name: [
            kind
            for x in stages[:i]
            if x.positions == stage.positions
            for kind in classes_of(x.node.stage.name)
        ]
        for i, stage in enumerate(stages)
        if stage.is_opaque
    }
    claimed = set[int]()

    def claim(x: PyTree) -> bool:
        fitting = [
            name
            for name in waiting
            if draft.table.stages[name].members().keys() == _arrays(x).keys()
        ]
        if fitting and kind_of(x) in waiting[fitting[0]]:
            waiting[fitting[0]].remove(kind_of(x))
        elif fitting:
            for path, array in _arrays(x).items():
                draft.put(f"{fitting[0]}/{path}", array)
            del waiting[fitting[0]]
            claimed.add(id(x))
        return id(x) in claimed

    pieces = [_Piece(x, at) for x, at in walk(state, is_whole=claim) if id(x) not in claimed]
    return [piece for piece in pieces if _arrays(piece.fields)]


def _match(draft: Draft, pieces: list[_Piece]) -> dict[str, _Piece]:
    """Gives each piece to the first free stage that has its class and its parameters."""
    sources: dict[str, _Piece] = {}
    for piece in pieces:
        ends = {end for name in _arrays(piece.state) for end in paths_in(name)[1:]}
        leaves = draft.table.trained & ends
        free = [x for name, x in draft.table.stages.items() if name not in sources]
        fitting = [x for x in free if _takes(x, piece)]
        if leaves:
            fitting = [x for x in fitting if leaves & draft.records[x.name].leaves]
            fitting = [x for x in fitting if leaves == draft.records[x.name].leaves] or fitting
        in_group = [x for x in fitting if _labels(x) == piece.at.labels]
        has_groups = any(map(_labels, fitting)) and bool(piece.at.labels)
        for stage in (in_group or ([] if has_groups and not leaves else fitting))[:1]:
            sources[stage.name] = piece
    return sources


def _takes(stage: StageEntries, piece: _Piece) -> bool:
    own = stage.node.stage
    if piece.kind in COUNTERS:
        is_in_window = Trait.COMBINES_CALLS in stage.node.scope.governed_by
        has_none = not classes_of(own.name)
        return own.has_schedule and has_none and is_in_window == bool(piece.at.windows)
    if piece.kind in INJECTIONS and stage.members().keys().isdisjoint(_hyperparams(piece)):
        return False
    return piece.kind in classes_of(own.name)


def _labels(stage: StageEntries) -> tuple[Any, ...]:
    return stage.keys[1::2]  # Stages and the labels of their groups take turns.


def _check_positions(draft: Draft, sources: dict[str, _Piece]) -> None:
    """Refuses slots that may have stood after other transforms than ours do."""
    table = draft.table
    positions = functools.cache(lambda: positions_under_optax(table.tx, table.params.source))
    for name, piece in sources.items():
        stage, record = table.stages[name], draft.records[name]
        if not (any(x.params for x in stage.entries) and slot_units(stage, table)):
            continue
        before = [
            x for x in around(draft.chain, record)[0] if x.output_units and x.leaves & record.leaves
        ]
        is_first = not piece.at.before
        if is_first and not before:
            continue  # Both hold plain gradients, whatever follows.
        if stage.node.wrapper and not is_first:
            continue  # The stages that it governs show whether its place is right.
        # A rule that normalizes would undo a rate before it, so what follows it does not matter.
        may_end_otherwise = stage.node.stage._normalizes and not before
        if any(
            (kind, at.before, at.inside) == (piece.kind, piece.at.before, piece.at.inside)
            and (at.after == piece.at.after or may_end_otherwise)
            and at.labels in ((), piece.at.labels)
            for kind, at in positions()
        ):
            continue
        raise Misuse(
            f"Optax's {piece.kind} has another place in its chain than {stage.node.title} has in "
            "`tx`, so its slots may be in other units. Convert into the same chain, written as it "
            "was for Optax, and pass the result to `migrate_state`."
        )


def _losses(piece: _Piece, tx: Transform) -> list[str]:
    """What would be lost with a piece that no stage takes."""
    where = "".join(f" in {label!r}" for label in piece.at.labels)
    if piece.kind in INJECTIONS:
        return [
            f"injected `{name}` of {unbox(x)!s}{where}"
            for name, x in piece.fields["hyperparams"].items()
            if not (_is_scheduled(piece, name) or _is_argument(tx, piece, name))
        ]
    is_idle = piece.kind == "MultiStepsState" and not np.any(piece.fields["mini_step"])
    return [] if piece.kind in _LIGHT or is_idle else [piece.kind + where]


def _is_scheduled(piece: _Piece, name: str) -> bool:
    return name in piece.fields.get("hyperparams_states", ())


def _is_argument(tx: Transform, piece: _Piece, name: str) -> bool:
    """Whether each constructor in `tx` that may stand for the injected one has this value."""
    injected = piece.fields["hyperparams"]
    value = np.asarray(unbox(injected[name]))
    having = [x for x in _arguments_in(tx, piece.at.labels) if name in x]
    having_all = [x for x in having if injected.keys() <= x.keys()]
    given = [x[name] for x in having_all or having]
    return bool(given) and all(
        isinstance(x, int | float | np.ndarray) and np.all(np.asarray(x, value.dtype) == value)
        for x in given
    )


def _arguments_in(x: object, labels: tuple[Any, ...]) -> Iterator[dict[str, Any]]:
    """Those of each constructor in `x`, defaults too. Of groups, only `labels` are entered."""
    if isinstance(x, Transform):
        if x.call and x.call.name in CONSTRUCTORS:
            parameters = inspect.signature(CONSTRUCTORS[x.call.name]).parameters
            yield {name: p.default for name, p in parameters.items()} | x.call.kwargs
            yield from _arguments_in([*x.call.args, *x.call.kwargs.values()], labels)
    elif isinstance(x, dict) and labels and labels[0] in x:
        yield from _arguments_in(x[labels[0]], labels[1:])
    elif isinstance(x, tuple | list | dict):
        for item in x.values() if isinstance(x, dict) else x:
            yield from _arguments_in(item, labels)


def _hyperparams(piece: _Piece) -> dict[str, Any]:
    return {f"hyperparams.{spell(k)}": unbox(v) for k, v in piece.fields["hyperparams"].items()}


def _steps(pieces: list[_Piece], stage: StageEntries) -> int | None:
    """The smallest count in the stage's group, or failing that anywhere."""
    counted = [x for x in pieces if x.count is not None]
    near = [x for x in counted if x.at.labels == _labels(stage)] or counted
    return min((x.count for x in near if x.count is not None), default=None)


def _convert(draft: Draft, stage: StageEntries, piece: _Piece) -> None:
    scalars, slots = _entries(piece, stage.node.stage)
    for field, value in scalars.items():
        name = f"{stage.name}/{field}"
        if name in draft.members:
            draft.put(name, value)
        if _is_scheduled(piece, field.removeprefix("hyperparams.")):
            draft.scheduled.add(name)
    if piece.kind == "AddNoiseState":
        draft.put_fresh(f"{stage.name}/rng_key")  # The noise is as strong, but another stream.
    frozen = frozen_paths(draft.table)  # Optax's `freeze` leaves them their slots.
    for slot, tree in slots.items():
        for path, x in _arrays(tree).items():
            name = f"{stage.name}/{slot}/{path}"
            if name in draft.members or not (path in frozen or TABLE[piece.kind].is_filler(x)):
                draft.put(name, x)


def _entries(piece: _Piece, own: Stage) -> tuple[dict[str, Any], dict[str, Any]]:
    """The scalars and the slots of a piece, as the stage `own` has them."""
    if piece.kind in INJECTIONS:
        return _hyperparams(piece), {}
    entries = TABLE[piece.kind].entries(piece.fields, own)
    if piece.kind == "MultiStepsState":
        return entries, {"sum": entries.pop("sum")}
    if not isinstance(own, Rule):
        return entries, {}
    # A centered RMSProp's mean must not be dropped unseen.
    names = {*own.slots(), "mu"} if own.name == "rmsprop" else own.slots()
    slots = {name: entries.pop(name) for name in names if name in entries}
    return entries, slots


def _arrays(x: PyTree) -> dict[str, Any]:
    tree = Tree(x)
    pairs = zip(tree.keys, map(plain, tree.values), strict=True)
    return {spell_path(keys): value for keys, value in pairs if is_array(value)}


def _whole(count: Any) -> int:
    if np.ndim(count):
        raise Misuse(f"a count has shape {np.shape(count)}. Pass one replica's copy of the state.")
    return int(count)
