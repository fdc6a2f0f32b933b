"""Reading the copies of the weights that a state holds, and seeding the master copy."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from gradtx._backends.memory import on_device, to_memory_of
from gradtx._chain.chain import as_transform
from gradtx._chain.flow import Flow
from gradtx._chain.plans import blank_flow
from gradtx._chain.program import Node, Program, States
from gradtx._chain.stage import Stage
from gradtx._chain.transform import Transform
from gradtx._inspect.containers import state_in
from gradtx._spec.arguments import DType, PyTree, check_argument
from gradtx._spec.axes import is_bound
from gradtx._spec.errors import Misuse, blaming, quoted
from gradtx._spec.trees import Tree, dtype_of, is_array, rebox, unbox
from gradtx._storage import rounding
from gradtx._storage.residuals import RESIDUALS
from gradtx._storage.slots import SlotPlan
from gradtx._transforms.averaging import AverageParams
from gradtx._wrappers.precision import MasterWeights

S = TypeVar("S", bound=Stage)


class Holder(Generic[S]):
    """A stage that keeps a slot, with its part of the state. The state is a private copy."""

    def __init__(self, name: str, stage: S, plan: States, state: States, tree: Tree) -> None:
        self.name = name
        """The keys that lead to it in the state, joined by "/"."""
        self.stage, self.plan, self.state, self.tree = stage, plan, state, tree

    def _nodes(self, slot: str) -> list[Any]:
        return self.tree.split(self.state[slot], f"the state's slot {slot!r}")

    def shapes(self, slot: str) -> dict[int, tuple[int, ...]]:
        arrays = enumerate(map(unbox, self._nodes(slot)))
        return {at: x.shape for at, x in arrays if is_array(x)}

    def fits(self, slot: str) -> bool:
        arrays = enumerate(map(unbox, self._nodes(slot)))
        found = {at: (x.shape, x.dtype.kind == "i") for at, x in arrays if is_array(x)}
        stores = self.plan[slot].stores
        return found == {x.members[0]: (y.shape, y.shapes.dtype.kind == "i") for x, y in stores}

    def read(self, slot: str) -> Iterator[tuple[int, jax.Array]]:
        """The slot's whole array for each position in the tree that has one."""
        if not self.fits(slot):
            raise Misuse(
                f"the slot {slot!r} does not fit the parameters. Pass the state and the parameters "
                "that the optimizer is given, without a replica axis."
            )
        nodes = self._nodes(slot)
        for leaf, store in self.plan[slot].stores:
            value = store.decode(on_device(unbox(nodes[leaf.members[0]])))
            yield from zip(leaf.members, leaf.layout.separate(value), strict=True)

    def write(self, slot: str, value_at: Callable[[int], jax.Array]) -> None:
        plan: SlotPlan = self.plan[slot]
        nodes = self._nodes(slot)
        for leaf, store in plan.stores:
            value = leaf.layout.arrange([value_at(i) for i in leaf.members]).astype(
                store.shapes.dtype
            )
            node = nodes[leaf.members[0]]
            nodes[leaf.members[0]] = rebox(node, to_memory_of(value, unbox(node)))
        self.state[slot] = self.tree.join(nodes)


def find_holders(
    kind: type[S], tx: Transform, state: States, tree: Tree
) -> tuple[list[Holder[S]], States]:
    """The stages of one kind, in groups too, and the copy of the state that they write to."""
    tx = as_transform(tx, "the first argument")
    program, found = tx._program, []
    if not any(isinstance(node.stage, kind) for node in program.everything()):
        raise Misuse(f"there is no {kind.name} in {tx!r}.")
    for node in program.walk():
        if getattr(node.stage, "shard_state", False) and not is_bound(node.averages_over[0]):
            raise Misuse(f"{node.title} has `shard_state=True`, so call this inside the map.")

    def visit(program: Program, plan: States, state: States, prefix: str) -> States:
        if not (isinstance(state, Mapping) and _needed(kind, program) <= set(state)):
            found_there = quoted(state) if isinstance(state, Mapping) else type(state).__name__
            raise Misuse(
                f"the state should have the stages {quoted(plan)}, but found {found_there}. The "
                "order of the arguments is (tx, state, params)."
            )
        state = dict(state)
        for node in program.walk():
            name = prefix + node.name
            if groups := node.groups:
                plans, states = plan[node.name], state[node.name]
                state[node.name] = {
                    k: visit(x, plans[k], states[k], f"{name}/{k}/") for k, x in groups.items()
                }
            elif isinstance(node.stage, kind):
                state[node.name] = dict(state[node.name])
                found.append(Holder(name, node.stage, plan[node.name], state[node.name], tree))
        return state

    plan = program.plan(blank_flow(program, tree))
    return found, visit(program, plan, tx._by_stage(state), "")


def _needed(kind: type[Stage], program: Program) -> set[str]:
    return {x.name for x in program.walk() if isinstance(x.stage, kind) or x.groups}


Copy = tuple[str, dict[int, jax.Array]]
"""The name of a stage, and its copy of the weights by position in the tree."""


def chosen_names(names: list[str], stage: str | None) -> list[str]:
    """The names that `stage` stands for: itself, or itself in any group. `None` stands for all."""
    if stage is None:
        return names
    if stage in names:
        return [stage]
    chosen = [name for name in names if name.endswith(f"/{stage}")]
    if not chosen:
        raise Misuse(f"`stage` must be one of {quoted(names)}, but is {stage!r}.")
    return chosen


def check_unambiguous(copies: Iterable[Copy], tree: Tree) -> None:
    """Stages in different groups complement each other. Two for the same leaf do not."""
    owners: dict[int, str] = {}
    for name, arrays in copies:
        for at in arrays:
            if at in owners:
                raise Misuse(
                    f"both {owners[at]!r} and {name!r} average {tree.paths[at]!r}. Choose one, as "
                    f"in `stage={name!r}`."
                )
            owners[at] = name


def master_params(tx: Transform, state: States, params: PyTree) -> PyTree:
    """The float32 weights that `master_weights` is training.

    Under `shard_state=True`, call it inside the map.
    """
    tree = Tree(params)
    values = [x.astype(jnp.float32) if dtype_of(x) in RESIDUALS else x for x in tree.values]
    with blaming("master_params"):
        for holder in find_holders(MasterWeights, tx, state_in(state), tree)[0]:
            for slot in RESIDUALS.values():
                for at, residual in holder.read(slot):
                    values[at] = holder.stage.residual(residual, jnp.asarray(tree.values[at]))
    return tree.like(values)


def with_master_params(
    tx: Transform, state: States, wide_params: PyTree, *, like: PyTree = None
) -> tuple[PyTree, States]:
    """Starts half-precision training from float32 weights without losing their low bits.

    Args:
        state: From `tx.init` on the half-precision parameters. It tells their dtypes.
        like: Those parameters. Needed where the state cannot tell: for mixed dtypes under
            `packed`, and if only some groups have master weights. Without it, frozen leaves are
            rounded too when all the others are.

    Returns:
        The rounded parameters, and the state with the remainders.

    Examples:
        >>> tx, wide = gradtx.chain(gradtx.master_weights(), gradtx.adam(1e-3)), jnp.array(1.001)
        >>> w, state = gradtx.with_master_params(tx, tx.init(wide.astype(jnp.bfloat16)), wide)
        >>> print(w.dtype, w, gradtx.master_params(tx, state, w))
        bfloat16 1 1.001
    """
    wide = Tree(wide_params)
    with blaming("with_master_params"):
        for dtypes in _guess_dtypes(tx, state, wide) if like is None else [_dtypes(wide, like)]:
            pairs = zip(wide.values, dtypes, strict=True)
            tree = Tree(wide.like([x if d is None else jnp.asarray(x, d) for x, d in pairs]))
            holders, new = find_holders(MasterWeights, tx, state, tree)
            if all(holder.fits(slot) for holder in holders for slot in RESIDUALS.values()):
                break
        else:
            raise Misuse(
                "the state does not tell these parameters' dtypes, or does not fit their shapes. "
                "Pass the parameters that `init` was given as `like=`."
            )
        for holder in holders:
            for dtype, slot in RESIDUALS.items():
                holder.write(slot, functools.partial(_residual, holder.stage, wide, dtype))
        return tree.source, as_transform(tx, "`tx`")._as_shown(new, tree.source, state)


def _residual(stage: MasterWeights, wide: Tree, dtype: Any, at: int) -> jax.Array:
    master = jnp.asarray(wide.values[at], jnp.float32)
    return stage.residual.encode(master, rounding.nearest(master, dtype), dtype)


def _dtypes(wide: Tree, like: PyTree) -> list[Any]:
    return [dtype_of(unbox(node)) for node in wide.split(like, "`like`")]


def _guess_dtypes(tx: Transform, state: States, wide: Tree) -> Iterator[list[Any]]:
    """One half-precision dtype for all leaves, then one for just those that have a remainder."""
    program, trained, mastered = as_transform(tx, "`tx`")._program, set[int](), set[int]()

    def visit(node: Node, flow: Flow) -> None:
        if isinstance(node.stage, MasterWeights) or node.stage.descends:
            seen = trained if node.stage.descends else mastered
            seen.update(at for leaf in flow.leaves for at in leaf.members)

    program.plan(blank_flow(program, wide, replicas=1), visit)
    if mastered and trained - mastered:
        return  # The state does not record the dtypes of another group's leaves.
    found: dict[int, Any] = {}
    for holder in find_holders(MasterWeights, tx, state, wide)[0]:
        for dtype, slot in RESIDUALS.items():
            found |= dict.fromkeys(holder.shapes(slot), dtype)
    if len(halves := set(found.values())) == 1:
        yield [next(iter(halves)) if dtype_of(x) == np.float32 else None for x in wide.values]
    yield [found.get(at) for at in range(len(wide.values))]


def averaged_params(
    tx: Transform, state: States, params: PyTree, *, stage: str | None = None, dtype: Any = None
) -> PyTree:
    """The moving average that `average_params` keeps, in the parameters' dtypes.

    A leaf that has none is returned as it is: a frozen one, and any before the first step. Under
    `shard_state=True`, call it inside the map.

    Args:
        stage: Which of several averages to read, by its name in the state: "average_params_2",
            say, or a name from `named_chain`. "label/name" is the one in that group.
        dtype: A dtype for all real floating leaves instead, those without an average too. With
            float32, the average of half-precision parameters is not rounded.

    Examples:
        >>> tx, w = gradtx.chain(gradtx.sgd(1.0), gradtx.average_params(0.5)), jnp.array(0.0)
        >>> state = tx.init(w)
        >>> for _ in range(2):
        ...     w, state = tx.step(jnp.array(1.0), state, w)
        >>> print(w, gradtx.averaged_params(tx, state, w))
        -2.0 -1.5
    """
    tree = Tree(params)
    if dtype is not None:
        dtype = check_argument(DType, dtype, "averaged_params: `dtype`")
    dtypes = [dtype if dtype and _is_real(x) else dtype_of(x) for x in tree.values]
    values = [jnp.asarray(x, dtype) if dtype and _is_real(x) else x for x in tree.values]
    with blaming("averaged_params"):
        holders = find_holders(AverageParams, tx, state_in(state), tree)[0]
        names = chosen_names([holder.name for holder in holders], stage)
        copies = [(x.name, dict(x.read("average"))) for x in holders if x.name in names]
        check_unambiguous(copies, tree)
    counts = {holder.name: unbox(holder.state["count"]) for holder in holders}
    for name, averages in copies:
        for at, average in averages.items():
            average = average.astype(dtypes[at])
            current = average if isinstance(values[at], jax.ShapeDtypeStruct) else values[at]
            values[at] = jnp.where(counts[name] > 0, average, current)
    return tree.like(values)


def _is_real(x: object) -> bool:
    dtype = dtype_of(x)
    return dtype is not None and dtype.kind != "c"
