"""A plain NumPy interpreter of chains, with real control flow and none of gradtx's machinery.

A gradient is a dict of float64 arrays whose first axis is the replica. Each stage is a function
`(memory, grads, call, rest)` that returns the updates, and calls `rest` for the stages after it.
"""

import collections
from typing import NamedTuple

import numpy as np


class Call(NamedTuple):
    params: dict
    touched: dict


def per_replica(x, like):
    return x.reshape(-1, *[1] * (like.ndim - 1))


def norm(*arrays):
    return np.sqrt(sum((x**2).reshape(len(x), -1).sum(1) for x in arrays))


def through(memory, grads, call, rest):
    return rest(grads, call)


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
    def touched(g):
        return (g != 0).any(tuple(axis for axis in range(g.ndim) if axis != 1), keepdims=True)

    return rest(grads, call._replace(touched={k: touched(g) for k, g in grads.items()}))


def clip_by_global_norm(memory, grads, call, rest):
    factor = np.minimum(1, 3 / norm(*grads.values()))
    return rest({k: g * per_replica(factor, g) for k, g in grads.items()}, call)


def rule(f, only=None, every_row=False):
    """A stage from `f(g, param, slots, t)`, which returns the update and the new slots."""

    def stage(memory, grads, call, rest):
        memory["t"], grads = memory.get("t", 0) + 1, dict(grads)
        for k in [k for k in grads if only is None or k in only]:
            slots = memory.setdefault(k, collections.defaultdict(float))
            update, new = f(grads[k], call.params[k], slots, memory["t"])
            touched = True if every_row else call.touched.get(k, True)
            slots.update({name: np.where(touched, x, slots[name]) for name, x in new.items()})
            grads[k] = np.where(touched, update, 0)
        return rest(grads, call)

    return stage


def momentum(g, param, slots, t):
    return g + 0.5 * slots["b"], {"b": g + 0.5 * slots["b"]}


def adam(g, param, slots, t):
    m, v = 0.9 * slots["m"] + 0.1 * g, 0.999 * slots["v"] + 0.001 * g**2
    return m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 0.5), {"m": m, "v": v}


def average_every_other_step(g, param, slots, t):
    average = param + g if t == 1 else (slots["a"] + param + g) / 2
    return g if t % 2 else average - param, {"a": average}


def clip_by_norm(g, param, slots, t):
    return g * per_replica(2 / np.maximum(norm(g), 2), g), {}


def train(stages, params, grads):
    memories = [{} for _ in stages]

    def run(i, grads, call):
        if i == len(stages):
            return grads
        return stages[i](memories[i], grads, call, lambda *args: run(i + 1, *args))

    for step in grads:
        updates = run(0, step, Call(params, {}))
        params = {k: p + updates.get(k, 0) for k, p in params.items()}
    return params
