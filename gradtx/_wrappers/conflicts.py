"""The pairs of stages that cannot work together, and what to tell the user of each."""

from gradtx._chain.conflicts import CONFLICTS, Conflict, Where
from gradtx._chain.foreign import Foreign
from gradtx._chain.rule import Rule, has_measure
from gradtx._chain.stage import Stage, reshapes_update
from gradtx._chain.traits import Trait
from gradtx._optimizers.hyperball import Hyperball
from gradtx._transforms.constraints import AfterStep
from gradtx._transforms.groups import Partition
from gradtx._wrappers.counting import CountPerLeaf
from gradtx._wrappers.data_parallel import DataParallel
from gradtx._wrappers.layering import PerLayer
from gradtx._wrappers.lazy_rows import LazyRows
from gradtx._wrappers.loss_scaling import LossScale
from gradtx._wrappers.masking import Freeze, Masked
from gradtx._wrappers.packing import Packed
from gradtx._wrappers.precision import TWO_ROUNDERS, MasterWeights, Rounder
from gradtx._wrappers.shared.guard import Guard

_NO_GROUP = "{} acts on the whole tree, so it cannot be in a group. Put it earlier in the chain."


def _spans_tree(stage: Stage) -> bool:
    return isinstance(stage, DataParallel | LossScale)


def _averages_again(own: DataParallel, other: Stage) -> bool:
    axes = other.averages_over if isinstance(other, DataParallel) else ()
    return not set(own.averages_over).isdisjoint(axes)


_TABLE = [
    Conflict(Partition, Where.INSIDE, lambda _, other: _spans_tree(other), _NO_GROUP),
    Conflict(
        Masked,
        Where.INSIDE,
        lambda own, other: _spans_tree(other) and not isinstance(own, Freeze),
        _NO_GROUP,
    ),
    Conflict(DataParallel, Where.INSIDE, _averages_again, "{} averages the same axis again."),
    Conflict(
        DataParallel,
        Where.INSIDE,
        lambda own, other: own.shard_state and not (other.elementwise or isinstance(other, Rule)),
        "`shard_state=True` gives each replica a flat part of every leaf, but {} needs whole "
        "arrays. Leave `shard_state` off, or use `state_shardings` under `jit`.",
    ),
    Conflict(
        DataParallel,
        Where.INSIDE,
        lambda own, other: own.shard_state and isinstance(other, DataParallel),
        "`shard_state=True` must be on the last data_parallel, but {} follows it.",
    ),
    Conflict(
        LossScale,
        Where.BEFORE,
        lambda _, other: isinstance(other, Guard),
        "it must be the first guard, but {} stands before it. That guard would judge scaled "
        "gradients and hide overflows. The loss scale itself skips non-finite steps.",
    ),
    Conflict(
        LazyRows,
        Where.BEFORE | Where.INSIDE,
        lambda _, other: isinstance(other, DataParallel) and other.shard_state,
        "it needs whole rows, but {} has `shard_state=True`, which cuts across them.",
    ),
    Conflict(
        LazyRows,
        Where.INSIDE,
        lambda _, other: isinstance(other, Packed) or Trait.COMBINES_CALLS in other._traits,
        "it must come after {}.",
    ),
    Conflict(
        LazyRows,
        Where.INSIDE,
        lambda _, other: isinstance(other, LazyRows),
        "one is enough, but {} follows it.",
    ),
    Conflict(
        Packed,
        Where.INSIDE,
        lambda _, other: isinstance(other, Foreign),
        "{} is a foreign stage, which takes only ordinary leaves. Put it before packed().",
    ),
    Conflict(
        Stage,
        Where.INSIDE,
        lambda own, other: Trait.REARRANGES in own._traits and isinstance(other, PerLayer),
        "it rearranges the leaves, and has to know their layers for that. Put {} before it.",
    ),
    Conflict(Rounder, Where.INSIDE, lambda _, other: isinstance(other, Rounder), TWO_ROUNDERS),
    Conflict(
        MasterWeights,
        Where.AFTER,
        lambda _, other: reshapes_update(other),
        "{} would change the update after it is rounded. Put this stage before the group.",
    ),
    Conflict(
        CountPerLeaf,
        Where.INSIDE,
        lambda _, other: isinstance(other, Rule) and bool(other.slots()) and has_measure(other),
        "{} takes one step size from all leaves, and needs one count.",
    ),
    Conflict(
        AfterStep,
        Where.AFTER,
        lambda _, other: other.descends,
        "it acts on the finished update, so it must come after {}.",
    ),
    Conflict(
        Hyperball,
        Where.BEFORE,
        lambda _, other: other.descends,
        "hyperball takes the place of the learning rate, but {} has already turned the gradient "
        "into a step. Put a direction before it, such as `scale_by_muon()`.",
    ),
]


def register() -> None:
    CONFLICTS.extend(_TABLE)
