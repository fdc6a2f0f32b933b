"""The step count by which a rule corrects its slots: the stage's, or each leaf's own."""

from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx._chain.leaf_counts import COUNT
from gradtx._chain.rule import Rule
from gradtx._checkpoint.matching import Entries
from gradtx._spec.errors import listing

_PER_LEAF = "leaf_"  # `count_per_leaf` puts it before the name of each scalar that it copies.
_TRIAL_STEPS = 1000


def depends_on_count(stage: Any) -> bool:
    """Whether fresh slots may give wrong steps under an old count, as Adam's do."""
    if stage.name in ("trace", "average_params", "schedule_free"):
        return False
    if isinstance(stage, Rule):
        return type(stage).scalars is not Rule.scalars and getattr(stage, "bias_correction", True)
    return stage.name == "foreign"


def is_shared(stage: Any, fields: Collection[str]) -> bool:
    """Whether a stage with these entries corrects all its leaves by one count."""
    return depends_on_count(stage) and not any(x.startswith(f"{COUNT}/") for x in fields)


def copied_scalar(field: str, scalars: Collection[str]) -> str | None:
    """Which of a stage's `scalars` this entry is one leaf's copy of, if any."""
    slot = field.partition("/")[0]
    scalar = slot.removeprefix(_PER_LEAF)
    return scalar if slot not in (scalar, field) and scalar in scalars else None


def fit_leaf_counts(
    name: str, rule: Rule, entries: Entries, needed: Collection[str], origins: Mapping[str, Entries]
) -> list[str]:
    """Gives kept leaves their own counts or takes them away, as `needed`. Returns the doubts.

    Args:
        origins: For each of `entries`, the entries of the saved stage that it comes from.
    """
    scalars = {"count", *rule.carried()}
    kept = {x.partition("/")[2]: origins[x] for x in entries if "/" in x and x in needed}
    for field in [x for x in entries if copied_scalar(x, scalars) and x not in needed]:
        del entries[field]
    for field in needed:
        scalar, origin = copied_scalar(field, scalars), kept.get(field.partition("/")[2], {})
        if scalar and scalar in origin and field not in entries:
            entries[field] = origin[scalar]
    if "count" not in entries or not is_shared(rule, needed):
        return []
    shared = entries["count"][0]
    own = {path: x.get(f"{COUNT}/{path}", x.get("count", [shared]))[0] for path, x in kept.items()}
    others = {path: count for path, count in own.items() if not np.array_equal(count, shared)}
    if not others:
        return []
    return [
        f"{listing(others)} had taken {listing(sorted({int(x) for x in others.values()}))} steps, "
        f"but now share the count of {name!r}, which is {shared}. Their bias correction is off "
        "until their slots have filled. Put `count_per_leaf()` before it to keep their own counts."
    ]


def doubts_of_start(
    name: str, stage: Any, entries: Entries, needed: Collection[str], fresh: list[str]
) -> list[str]:
    """What to say if the slots `fresh` start in a stage that has taken steps."""
    if is_shared(stage, needed):
        return [late_start(name, [f"{name}/{x}" for x in fresh], stage, entries)]
    late = [f"{name}/{x}" for x in fresh if f"{COUNT}/{x.partition('/')[2]}" in entries]
    text = "start from nothing, but their leaves keep their counts, so they get no bias correction."
    return [f"{listing(late)} {text}"] if late else []


def late_start(
    name: str, fresh: list[str], stage: Any = None, entries: Entries | None = None
) -> str:
    """The warning for slots that start under an old count. `entries` has the stage's scalars."""
    start = f"{listing(fresh)} start from nothing, but share the count of {name!r}"
    effect = "their first steps can be several times too large or too small"
    if isinstance(stage, Rule) and entries and "count" in entries:
        start += f", which is {entries['count'][0]}"
        if (jolt := _jolt(stage, entries)) > 1.1:
            effect = f"their steps can reach {jolt:.1f} times the rate, before any clip"
        elif jolt <= 1.1:  # It may also be unknown.
            effect = "their first steps differ from those of a fresh start"
    fix = "Put `count_per_leaf()` before it, which gives each leaf a count of its own."
    if stage is not None and not isinstance(stage, Rule):
        fix = (
            "Use gradtx's own rule after `count_per_leaf()`, or give new parameters a stage of "
            "their own, as in `chain(masked(tx, old), masked(tx, new))`."
        )
    return f"{start}. They get no bias correction, so {effect}. {fix}"


def _jolt(rule: Rule, entries: Entries) -> float:
    """A late leaf's largest step under a steady gradient, relative to that of a run's start."""
    scalars = {x: entries[x][0] for x in ("count", *rule.carried()) if x in entries}

    def largest_step(late: bool) -> jax.Array:
        w = jnp.ones((2, 2), jnp.float32)
        ((name, own),) = rule.init(w).items()
        own |= {key: jnp.asarray(x, own[key].dtype) for key, x in scalars.items() if late}
        updates = jax.lax.scan(
            lambda state, _: rule.update(w, state, w)[::-1], {name: own}, length=_TRIAL_STEPS
        )[1]
        return jnp.abs(updates).max()

    try:
        return float(jax.jit(lambda: largest_step(True) / largest_step(False))())
    except (TypeError, ValueError):  # It needs its model's paths or a keyword. The size is unknown.
        return float("nan")
