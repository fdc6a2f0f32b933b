"""A table of what an optimizer will do to each parameter, and what its state costs."""

import collections
import dataclasses
import html
import math
import warnings
from collections.abc import Sequence

import jax

from gradtx._chain.chain import as_transform
from gradtx._chain.flow import Flow
from gradtx._chain.plans import Opaque, PlanEntry, blank_flow, map_plan, over_arrays
from gradtx._chain.program import Node, Program, States
from gradtx._chain.rule import Rule
from gradtx._chain.transform import Transform
from gradtx._optimizers.matrices import MatrixAxes
from gradtx._spec.arguments import PyTree, Size, check_argument, is_zero
from gradtx._spec.errors import blaming
from gradtx._spec.trees import Tree, is_array, parameter_of
from gradtx._storage.slots import SlotPlan
from gradtx._transforms.groups import SetToZero
from gradtx._wrappers.fusion import Fuse, recording_reasons
from gradtx._wrappers.masking import Freeze

Table = list[list[str]]


@dataclasses.dataclass
class LeafSummary:
    path: str
    shape: tuple[int, ...]
    dtype: str
    group: str = ""
    decayed: bool = False
    frozen: bool = True
    state_bytes: int = 0
    formats: list[str] = dataclasses.field(default_factory=list)
    """How each of its slots is stored."""
    fused: bool = False
    not_fused_because: str = ""
    """Empty if it is fused, and if the chain has no `fused`."""
    matrix: str = ""
    """The matrices that Muon, SOAP or Hyperball see in it, as inputs → outputs."""
    layers: int = 0
    """The length of its first axis, if `per_layer` has selected it."""

    @property
    def layer_shape(self) -> tuple[int, ...]:
        return self.shape[1:] if self.layers else self.shape


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """Prints as two tables, in a terminal or a notebook. Bytes are those of one replica."""

    stages: list[tuple[str, str, int]]
    """The name, the constructor and the state's bytes of each stage."""
    leaves: list[LeafSummary]
    replicas: int

    @property
    def state_bytes(self) -> int:
        return sum(size for _, _, size in self.stages)

    def __repr__(self) -> str:
        return "\n\n".join([*map(_as_text, self._tables()), self._totals()])

    def _repr_html_(self) -> str:
        return "".join([*map(_as_html, self._tables()), f"<p>{self._totals()}</p>"])

    def _tables(self) -> tuple[Table, Table]:
        stages = [[name, origin, f"{size:,}"] for name, origin, size in self.stages]
        leaves = [
            [
                leaf.path,
                f"{leaf.layers} × " * bool(leaf.layers) + f"{leaf.dtype}{list(leaf.layer_shape)}",
                leaf.group,
                leaf.matrix,
                "frozen" if leaf.frozen else "decayed" if leaf.decayed else "no decay",
                ", ".join(f"{n} × {x}" for x, n in collections.Counter(leaf.formats).items()),
                "yes" if leaf.fused else leaf.not_fused_because and f"no: {leaf.not_fused_because}",
                f"{leaf.state_bytes:,}",
            ]
            for leaf in self.leaves
        ]
        header = [
            "parameter",
            "type",
            "group",
            "matrix",
            "treatment",
            "slots",
            "fused",
            "state bytes",
        ]
        return [["stage", "from", "state bytes"], *stages], [header, *leaves]

    def _totals(self) -> str:
        def count(chosen: Sequence[LeafSummary]) -> int:
            return sum(math.prod(leaf.shape) for leaf in chosen)

        total, size = count(self.leaves), self.state_bytes
        frozen = count([leaf for leaf in self.leaves if leaf.frozen])
        decayed = count([leaf for leaf in self.leaves if leaf.decayed and not leaf.frozen])
        where = f" on each of {self.replicas} replicas" if self.replicas > 1 else ""
        return (
            f"{total:,} parameters in {len(self.leaves):,} leaves: {decayed:,} decayed, {frozen:,} "
            f"frozen.\nState{where}: {size:,} bytes{_rounded(size)}, "
            f"{size / max(total, 1):.2f} per parameter."
        )


def summary(tx: Transform, params: PyTree, replicas: int = 1) -> Summary:
    """Describes the stages of `tx`, and how they treat each parameter. It allocates no state.

    Args:
        params: Arrays, or abstract ones from `jax.eval_shape`.
        replicas: The number of replicas among which `shard_state=True` shares the state.

    Returns:
        An object that prints as a table. Its `state_bytes` is the total, and its `leaves` have a
        `path`, `group`, `layers`, `matrix`, `decayed`, `frozen`, `fused` and `state_bytes`.

    Examples:
        >>> tx = gradtx.adamw(1e-3, mask=gradtx.select(min_ndim=2))
        >>> gradtx.summary(tx, {"w": jnp.ones((8, 4)), "b": jnp.ones(4)})
        stage          from   state bytes
        adam           adamw          292
        learning_rate  adamw            8
        weight_decay   adamw            4
        <BLANKLINE>
        parameter  type           treatment  slots        state bytes
        b          float32[4]     no decay   2 × float32           32
        w          float32[8, 4]  decayed    2 × float32          256
        <BLANKLINE>
        36 parameters in 2 leaves: 32 decayed, 0 frozen.
        State: 304 bytes, 8.44 per parameter.
    """
    replicas = check_argument(Size, replicas, "summary: `replicas`")
    program, tree = as_transform(tx, "summary")._program, Tree(params)
    leaves = {
        at: LeafSummary(path, tuple(x.shape), str(x.dtype))
        for at, (path, x) in enumerate(zip(tree.paths, tree.values, strict=True))
        if is_array(x)
    }
    flow = blank_flow(program, tree, replicas)
    flow = flow.with_leaves(leaf for leaf in flow.leaves if leaf.members[0] in leaves)
    for leaf in flow.leaves:
        leaves[leaf.members[0]].frozen = False
    plan = program.plan(flow, lambda node, seen: _note_treatment(node, seen, leaves))
    if any(isinstance(node.stage, Fuse) for node in program.everything()):
        _note_kernels(as_transform(tx, "summary"), params, replicas, leaves)
    return Summary(_stage_rows(program, plan, tree, leaves), list(leaves.values()), replicas)


def _note_treatment(node: Node, flow: Flow, leaves: dict[int, LeafSummary]) -> None:
    stage, routes = node.stage, node.stage.routes(flow.shown)
    strength = getattr(stage, "weight_decay", None)
    decays = isinstance(stage, Rule) and strength is not None and not is_zero(strength)
    for at, layout in ((at, leaf.layout) for leaf in flow.leaves for at in leaf.members):
        leaf, route = leaves[at], routes and routes[at]
        if layout.layered:
            (leaf.layers,) = layout.layers
        leaf.frozen |= isinstance(stage, SetToZero) or (isinstance(stage, Freeze) and not route)
        leaf.decayed |= (
            decays and isinstance(stage, Rule) and bool(stage.reaches(route)) and route is not False
        )
        if isinstance(route, MatrixAxes):
            with blaming(node.title):
                seen = route.describe(layout.of_one_layer.shape, leaf.path)
            leaf.matrix = seen if leaf.matrix in ("", seen) else f"{leaf.matrix}, then {seen}"
        if node.groups:
            leaf.group = f"{leaf.group}/{route}" if leaf.group else str(route)


def _note_kernels(
    tx: Transform, params: PyTree, replicas: int, leaves: dict[int, LeafSummary]
) -> None:
    """Traces a step, in which `fused` tells what it makes of each leaf."""
    step, arrays = over_arrays(lambda p: tx.step(p, tx.init(p), p, value=1.0)[1], params)
    axes = [(axis, replicas) for axis in tx._program.replica_axes]
    with recording_reasons() as reasons, warnings.catch_warnings(action="ignore"):
        try:
            jax.make_jaxpr(step, axis_env=axes)(arrays)
            otherwise = "no stage after fused() works on it"
        except (TypeError, ValueError):
            reasons.clear()
            otherwise = "unknown, since a step needs more than the parameters"
    for at, leaf in leaves.items():
        leaf.not_fused_because = reasons.get(at, otherwise) or ""
        leaf.fused = not leaf.not_fused_because


def _stage_rows(
    program: Program, plan: States, tree: Tree, leaves: dict[int, LeafSummary], prefix: str = ""
) -> list[tuple[str, str, int]]:
    rows = []
    for node in program.walk():
        groups, own = node.groups, plan.get(node.name)
        sizes = None if groups else map_plan(lambda entry: _account(entry, tree, leaves), own)
        rows.append((prefix + node.name, node.origin, sum(jax.tree.leaves(sizes))))
        for label, inner in groups.items():
            rows += _stage_rows(inner, plan[node.name][label], tree, leaves, f"{prefix}{label}/")
    return rows


def _account(entry: PlanEntry, tree: Tree, leaves: dict[int, LeafSummary]) -> int:
    """The bytes of an entry of the plan, which are also put down to the leaves that own them."""
    shares: list[tuple[int | None, int, str]] = []
    if isinstance(entry, SlotPlan):
        for leaf, store in entry.stores:
            size = _bytes(store.shapes) // len(leaf.members)
            shares += [(at, size, store.format.name) for at in leaf.members]
    elif isinstance(entry, Opaque):
        state = Tree(entry.shapes(tree))
        pairs = zip(parameter_of(state, tree), state.values, strict=True)
        shares = [(at, _bytes(x), str(x.dtype)) for at, x in pairs if is_array(x)]
    else:
        return _bytes(entry)
    for at, size, name in shares:
        if at is not None:
            leaves[at].state_bytes += size
            leaves[at].formats.append(name)
    return sum(size for _, size, _ in shares)


def _bytes(arrays: PyTree) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(arrays))


def _rounded(size: int) -> str:
    power = min((len(str(size)) - 1) // 3, 4)
    return f" ({size / 1000**power:.1f} {' kMGT'[power]}B)" if power else ""


def _used_columns(table: Table) -> Table:
    columns = [column for column in zip(*table, strict=True) if any(column[1:]) or not table[1:]]
    return [list(row) for row in zip(*columns, strict=True)]


def _as_text(table: Table) -> str:
    table = _used_columns(table)
    *widths, last = (max(map(len, column)) for column in zip(*table, strict=True))
    return "\n".join(
        "  ".join([*map(str.ljust, row, widths), row[-1].rjust(last)]) for row in table
    )


def _as_html(table: Table) -> str:
    def row(cells: list[str], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

    header, *body = _used_columns(table)
    return f"<table>{row(header, 'th')}{''.join(row(cells, 'td') for cells in body)}</table>"
