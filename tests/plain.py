"""A plain NumPy interpreter of chains, with real control flow and none of gradtx's machinery.

A gradient is a dict of float64 arrays whose first axis is the replica. A leaf without a gradient
is left out. Each stage is a function `(memory, grads, call, rest)` that returns the updates, and
calls `rest` for the stages after it.
"""

import collections
import functools
from typing import NamedTuple

import numpy as np


class Exact:
    """What the model asks about the values that are stored. Here nothing is rounded or recorded.

    `tests.features.Stored` answers for a run of gradtx, and checks that run against the model.
    """

    def slot(self, name, key, exact, layered=False):
        """The value of a compressed slot for the rest of this step, and for the next one."""
        return exact, exact

    def param(self, key, old, exact):
        """The value that a parameter takes in this step."""
        return exact

    def residual(self, key, master, update):
        """What the new parameter lacks of its new master weight."""
        return 0

    def norms(self, key, **arrays):
        """Is told the arrays whose norms this step records."""


class Call(NamedTuple):
    params: dict
    stored: Exact
    touched: dict
    gradient: dict
    """Each leaf's gradient, unscaled, as it was before the first stage that changed it."""
    compressed: bool = False
    layered: tuple = ()
    """The leaves whose first axis, after that of the replicas, counts layers."""

    def own_norm(self, key, g):
        """The norm of each replica's parameter or layer, which broadcasts against it."""
        axes = tuple(range(1 + (key in self.layered), g.ndim))
        return np.sqrt((g**2).sum(axes, keepdims=True))


def per_replica(x, like):
    return x.reshape(-1, *[1] * (like.ndim - 1))


def norm(*arrays):
    return np.sqrt(sum((x**2).reshape(len(x), -1).sum(1) for x in arrays))


def finite(x):
    if not np.isfinite(x).all():
        raise FloatingPointError("No guard kept a NaN out of the state or the parameters.")
    return x


def through(memory, grads, call, rest):
    return rest(grads, call)


def compress(memory, grads, call, rest):
    return rest(grads, call._replace(compressed=True))


def per_layer(*keys):
    return lambda memory, grads, call, rest: rest(grads, call._replace(layered=keys))


def master_weights(memory, grads, call, rest):
    masters = {k: p + memory.get(k, 0) for k, p in call.params.items()}
    updates = rest(grads, call._replace(params=masters))
    for k, update in updates.items():
        memory[k] = call.stored.residual(k, masters[k] + update, update)
    return {k: masters[k] + update - call.params[k] for k, update in updates.items()}


def track_norms(memory, grads, call, rest):
    updates = rest(grads, call)
    for k, update in updates.items():
        call.stored.norms(k, grad=call.gradient.get(k, update), update=update, param=call.params[k])
    return updates


def note_gradient(grads, call):
    for k, g in grads.items():
        call.gradient.setdefault(k, g)


def mean_over_replicas(memory, grads, call, rest):
    return rest({k: np.broadcast_to(g.mean(0), g.shape) for k, g in grads.items()}, call)


def guard(limit):
    def stage(memory, grads, call, rest):
        return rest(grads, call) if np.sqrt(np.mean(norm(*grads.values()) ** 2)) <= limit else {}

    return stage


def loss_scale(memory, grads, call, rest):
    """Starts at 2, doubles on every second good step, and halves on a bad one."""
    scale, streak = memory.get("scale", 2), memory.get("streak", 0) + 1
    if not np.isfinite(norm(*grads.values())).all():
        memory.update(scale=max(scale / 2, 1), streak=0)
        return {}
    memory.update(scale=scale * (1 + (streak == 2)), streak=streak % 2)
    call.gradient.update({k: g / scale for k, g in call.gradient.items() if k in grads})
    return rest({k: g / scale for k, g in grads.items()}, call)


def accumulate_two(memory, grads, call, rest):
    if "first" not in memory:
        memory["first"] = grads
        return {}
    first = memory.pop("first")
    return rest({k: (first[k] + g) / 2 for k, g in grads.items()}, call)


def freeze(key):
    return lambda memory, grads, call, rest: rest({k: grads[k] for k in grads if k != key}, call)


def lazy_rows(memory, grads, call, rest):
    def touched(key, g):
        rows = (1, 2) if key in call.layered else (1,)
        return (g != 0).any(tuple(i for i in range(g.ndim) if i not in rows), keepdims=True)

    return rest(grads, call._replace(touched={k: touched(k, g) for k, g in grads.items()}))


def clip_by_norm(memory, grads, call, rest):
    """To 2."""
    note_gradient(grads, call)
    clipped = {k: g * 2 / np.maximum(call.own_norm(k, g), 2) for k, g in grads.items()}
    return rest({k: np.where(call.touched.get(k, True), g, 0) for k, g in clipped.items()}, call)


def clip_by_running_norm(memory, grads, call, rest):
    """With the arguments 2, 1.5, 0.5 and 2."""
    note_gradient(grads, call)
    memory["t"], clipped = memory.get("t", 0) + 1, {}
    for k, g in grads.items():
        found, usual = call.own_norm(k, g), memory.get(k, np.inf)
        warms_up = (memory["t"] <= 2) | np.isinf(usual)
        limit = np.where(warms_up, 2, 1.5 * usual)
        clipped[k] = np.where(call.touched.get(k, True), g * limit / np.maximum(found, limit), 0)
        kept = np.minimum(found, limit)
        new = np.where(warms_up, np.minimum(usual, kept), (usual + kept) / 2)
        memory[k] = np.where(found > 0, new, usual)
    return rest(clipped, call)


def clip_by_global_norm(limit):
    def stage(memory, grads, call, rest):
        note_gradient(grads, call)
        factor = limit / np.maximum(norm(*grads.values()), limit)
        return rest({k: g * per_replica(factor, g) for k, g in grads.items()}, call)

    return stage


def scope(stages, only=None):
    """Runs `stages` to their end on the leaves in `only`. Where they skip, zeros go on."""

    def stage(memory, grads, call, rest):
        chosen = {k: g for k, g in grads.items() if only is None or k in only}
        updates = run(stages, memory, chosen, call)
        return rest(grads | {k: updates.get(k, np.zeros_like(g)) for k, g in chosen.items()}, call)

    return stage


class Slots:
    """One leaf's slots during one step."""

    def __init__(self, values, key, touched, rounded):
        self.values, self.key, self.touched, self.rounded = values, key, touched, rounded
        self.assigned = {}

    def __getitem__(self, name):
        return self.assigned.get(name, self.values[name])

    def __setitem__(self, name, x):
        x = finite(np.where(self.touched, x, self[name]))
        self.assigned[name], self.values[name] = self.rounded(name, self.key, x)


def rule(f, only=None, every_row=False, wide=False):
    """A stage from `f(g, param, slots, t)`. With `wide`, its slots are never compressed."""

    def stage(memory, grads, call, rest):
        note_gradient(grads, call)
        memory["t"], grads = memory.get("t", 0) + 1, dict(grads)
        stored = call.stored if call.compressed and not wide else Exact()
        for k in [k for k in grads if only is None or k in only]:
            touched = True if every_row else call.touched.get(k, True)
            rounded = functools.partial(stored.slot, layered=k in call.layered)
            values = memory.setdefault(k, collections.defaultdict(float))
            update = f(grads[k], call.params[k], Slots(values, k, touched, rounded), memory["t"])
            grads[k] = np.where(touched, update, 0)
        return rest(grads, call)

    return stage


def momentum(g, param, slots, t):
    slots["trace"] = g + 0.5 * slots["trace"]
    return slots["trace"]


def adam(g, param, slots, t):
    slots["mu"] = 0.9 * slots["mu"] + 0.1 * g
    slots["nu"] = 0.999 * slots["nu"] + 0.001 * g**2
    return slots["mu"] / (1 - 0.9**t) / (np.sqrt(slots["nu"] / (1 - 0.999**t)) + 0.5)


def average_every_other_step(g, param, slots, t):
    slots["average"] = param + g if t == 1 else (slots["average"] + param + g) / 2
    return g if t % 2 else slots["average"] - param


def run(stages, memory, grads, call):
    def from_stage(i, grads, call):
        if i == len(stages):
            return grads
        own = memory.setdefault(i, {})
        return stages[i](own, grads, call, lambda *args: from_stage(i + 1, *args))

    return from_stage(0, grads, call)


def train(stages, params, grads, stored_at=lambda step: Exact()):
    """The parameters after each step."""
    memory, history = {}, []
    for step, g in enumerate(grads):
        stored = stored_at(step)
        updates = run(stages, memory, g, Call(params, stored, {}, {}))
        params = {k: stored.param(k, p, finite(p + updates.get(k, 0))) for k, p in params.items()}
        history.append(params)
    return history


def spacing(x, mantissa_bits, min_exponent=-126):
    """The distance from `|x|` to the next larger number of a floating-point format."""
    exponent = np.frexp(np.maximum(np.abs(x), 2.0**min_exponent))[1] - 1
    return 2.0 ** (exponent - mantissa_bits)


def neighbours(x, mantissa_bits, min_exponent=-126):
    """The numbers of that format just below and just above `x`. Both are `x` if it is one."""
    step = spacing(x, mantissa_bits, min_exponent)
    return np.floor(x / step) * step, np.ceil(x / step) * step
