"""What a checkpoint records of each stage, so that a load can tell how the chain was edited."""

import dataclasses
import json
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from gradtx._chain.chain import as_transform
from gradtx._chain.foreign import Foreign
from gradtx._chain.program import Node
from gradtx._checkpoint.index import StateIndex, only_reports
from gradtx._checkpoint.names import family, kind_of
from gradtx._optimizers.matrices import MatrixRule
from gradtx._spec.errors import Misuse
from gradtx._spec.values import Value

FACTOR, WINDOW_SUM = "factor", "window_sum"
LOSS_SCALES = ("dynamic_loss_scale", "static_loss_scale")

# Stages that change the gradient, but leave it about as large as it was.
_KEEP_UNITS = (
    *("weight_decay", "add_noise", "ema", "stateless"),
    *("constrain", "keep_params_nonnegative", "schedule_free", "average_params"),
)
# Stages whose slots are not made of the gradients that reach them.
_OWN_UNITS = ("average_params", "schedule_free", "master_weights", "zero_nans")
_FACTORS = ("learning_rate", "scale", "reduce_on_plateau")
# Stages that a load cannot check by the names of their entries.
_NEED_ROLES = ("accumulate", "amsgrad", "inject_hyperparams", "reduce_on_plateau")


@dataclasses.dataclass(frozen=True)
class Role:
    """One stage's part in its chain. A chain is a list of them, in the order that they run."""

    name: str
    """What the names of its entries start with. Empty if it has none."""
    kind: str
    leaves: frozenset[str]
    """The paths of the parameters that it sees."""
    settings: str = ""
    """A digest of its hyperparameters, which tells two stages of one kind apart."""
    builds: tuple[str, ...] = ()
    """For `inject_hyperparams`, the kinds of stage that get its values."""
    windows: int = 0
    """How many accumulators govern it."""
    effect: str = ""
    """How it changes the units of what passes through it: `FACTOR`, `WINDOW_SUM`, or in a way of
    its own, for which its kind stands. Empty if it does not."""
    negates: bool = False
    convention: str = ""
    """The setting that decides what one of its slots means."""
    replicas: int | None = None
    """For `accumulate`, the number of replicas whose mean weight it keeps, if that is known."""
    matrices: Mapping[str, str] = dataclasses.field(default_factory=dict, hash=False)
    """For a rule that keeps slots for each matrix, the axes and blocks of each parameter's."""


def describe(index: StateIndex, replicas: int | None = None) -> list[Role]:
    windows = [
        {id(inner) for inner in node.inner.everything()}
        for node in index.program.everything()
        if node.stage.name == "accumulate"
    ]
    roles = []
    for name, node, members in index.places:
        stage, effect = node.stage, _effect(node, has_state=bool(name))
        if not (name or effect):
            continue
        role = Role(
            name,
            stage.name,
            frozenset(index.paths[i] for i in members),
            settings=f"{zlib.crc32(repr(_comparable(stage.fields())).encode()):08x}",
            builds=_builds(stage),
            windows=sum(id(node) in governed for governed in windows),
            effect=effect,
            negates=bool(stage.descends),
            convention=_convention(stage),
            replicas=replicas if stage.name == "accumulate" else None,
            matrices=_matrices(stage, index, members),
        )
        roles.append(role)
    return roles


def from_name(name: str, leaves: frozenset[str]) -> Role:
    """What a stage's name alone tells of it."""
    kind = kind_of(name)
    effect = FACTOR if kind in _FACTORS else ""
    return Role(name, kind, leaves, effect=effect, negates=kind == "learning_rate")


def holders(index: StateIndex) -> set[str]:
    """The stages whose state is in the units of the gradients that reach them."""
    kinds = {name: node.stage.name for name, node in index.stages.items()}
    found = {site.stage for site in index.sites if site.layout.shape or not site.is_scalar}
    found |= {name for name, kind in kinds.items() if kind == "skip_spikes"}
    found -= {name for name, node in index.stages.items() if only_reports(node.stage)}
    return {name for name in found if kinds[name] not in _OWN_UNITS}


def around(roles: list[Role], role: Role) -> tuple[list[Role], list[Role]]:
    """The stages before `role`, and after it, that change the units of any of its parameters."""
    at = next(i for i, x in enumerate(roles) if x is role)

    def relevant(others: list[Role]) -> list[Role]:
        return [x for x in others if x.effect and not x.leaves.isdisjoint(role.leaves)]

    return relevant(roles[:at]), relevant(roles[at + 1 :])


def loss_scale_after(roles: list[Role], role: Role) -> Role | None:
    """The stage that unscales the gradients, if `role` sees them while they are still scaled."""
    later = roles[roles.index(role) + 1 :]
    return next((x for x in later if x.kind in LOSS_SCALES), None)


def is_plain(roles: list[Role], index: StateIndex) -> bool:
    """Whether each stage is the only one of its kind, and all slots hold plain gradients."""
    families = [family(role.name) for role in roles if role.name]
    if len(set(families)) < len(families) or any(role.kind in _NEED_ROLES for role in roles):
        return False
    if any(role.matrices for role in roles):
        return False
    holding = holders(index)
    return not any(
        around(roles, role)[0] or loss_scale_after(roles, role)
        for role in roles
        if role.name in holding
    )


def encode(roles: list[Role], everything: frozenset[str]) -> str:
    masks = list(dict.fromkeys(role.leaves for role in roles if role.leaves != everything))
    stages = [
        vars(role) | {"leaves": None if role.leaves == everything else masks.index(role.leaves)}
        for role in roles
    ]
    record = {"masks": [sorted(mask) for mask in masks], "stages": stages}
    return json.dumps(record, separators=(",", ":"))


def decode(text: str | bytes, everything: frozenset[str]) -> list[Role]:
    """The roles in `text`, for the parameters that there are now."""
    known = {field.name for field in dataclasses.fields(Role)}
    try:
        record = json.loads(text)
        # A mask of paths that have all been renamed says nothing any more.
        masks = [everything.intersection(mask) or everything for mask in record["masks"]]
        roles = []
        for stage in record["stages"]:
            fields = {key: x for key, x in stage.items() if key in known}
            fields["leaves"] = everything if stage["leaves"] is None else masks[stage["leaves"]]
            fields |= {"name": str(stage["name"]), "builds": tuple(stage["builds"])}
            fields["matrices"] = dict(stage.get("matrices", {}))
            roles.append(Role(**fields))
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise Misuse(f"its description of the stages is not valid ({error!r}).") from None
    return roles


def _effect(node: Node, has_state: bool) -> str:
    stage: Any = node.stage
    if stage.name == "accumulate":
        return "" if stage.mean else WINDOW_SUM
    if stage.passes_gradient or stage.name in _KEEP_UNITS:
        return ""
    if isinstance(stage, Foreign):
        # Only the name of the function that made it is known. Without state, most are clips.
        if node.origin in ("scale", "scale_by_schedule"):
            return FACTOR
        return stage.name if has_state else ""
    return FACTOR if stage.name in _FACTORS else stage.name


def _convention(stage: Any) -> str:
    if stage.name == "amsgrad" and hasattr(stage, "max_raw"):
        return f"max_raw={stage.max_raw or not stage.bias_correction_nu}"
    return ""


def _matrices(stage: Any, index: StateIndex, members: Iterable[int]) -> dict[str, str]:
    if not (isinstance(stage, MatrixRule) and stage.slots()):
        return {}
    routes = stage.routes(index.tree)
    return {
        index.paths[i]: f"matrix({axes.reduction_axis}, {axes.output_axis}, blocks={axes.blocks})"
        for i in members
        if (axes := routes[i])
    }


def _builds(stage: Any) -> tuple[str, ...]:
    if stage.name != "inject_hyperparams":
        return ()
    first = {key: x(jnp.int32(0)) if callable(x) else x for key, x in stage.injected.items()}
    built = as_transform(stage.factory(**stage.static, **first), "inject_hyperparams")
    return tuple(node.stage.name for node in built._program.everything())


def _comparable(x: Any) -> Any:
    """A hyperparameter as data that are the same in every process."""
    if isinstance(x, Value):
        return type(x).__name__, _comparable(x.fields())
    if isinstance(x, Mapping):
        return [(key, _comparable(value)) for key, value in x.items() if isinstance(key, str)]
    if isinstance(x, list | tuple):
        return [_comparable(value) for value in x]
    if isinstance(x, np.generic):
        return x.item()
    if x is None or isinstance(x, int | float | str):
        return x
    return getattr(x, "__qualname__", type(x).__name__)
