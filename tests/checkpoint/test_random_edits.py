"""Random edits between a save and a load either continue the right trajectory, or are said.

The oracle is a float64 model in which each stage owns its state, wherever an edit moves it. It
holds no loss scale and no replicas, and converts sums when the factors before them change.
"""

import copy
import dataclasses
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, assume, given, settings
from hypothesis import strategies as st

import gradtx

PARAMS = {name: jnp.zeros(2) for name in "abc"}
MASKS = ["abc", "abc", "a", "bc", "ab"]
BEFORE, AFTER, SHARDS, WINDOW = 3, 4, 4, 2
FACTORS = ("scale", "injected scale", "sgd", "keras sgd")
BODY = (*FACTORS, "injected scale", "injected clip", "clip", "trace")
SINGLES = ("accumulate", "data_parallel", "loss scale")

_rng = np.random.default_rng(0)
GRADS = _rng.normal(size=(BEFORE + AFTER, SHARDS, 3, 2))  # Call, shard, leaf, element.
WEIGHTS = _rng.uniform(2, 9, size=(BEFORE + AFTER, SHARDS))


@dataclasses.dataclass
class Stage:
    kind: str
    number: int
    mask: str = "abc"
    is_set: bool = False
    """Whether its injected value has been halved, as it is before the first step."""
    total: np.ndarray | float = 0.0
    weight: float = 0.0
    seen: int = 0

    @property
    def first_value(self):
        return 0.3 + 0.11 * self.number

    @property
    def value(self):
        return self.first_value / 2 if self.is_set else self.first_value

    @property
    def chosen(self):
        return np.array([[name in self.mask] for name in PARAMS])

    @property
    def decay(self):
        return 0.9 - 0.03 * self.number

    @property
    def factor(self):
        gain = {"sgd": -self.value, "keras sgd": -self.value}.get(self.kind, self.value)
        return np.where(self.chosen & (self.kind in FACTORS), gain, 1.0)

    def build(self):
        inject, x = gradtx.inject_hyperparams, self.first_value
        tx = {
            "scale": lambda: gradtx.scale(x),
            "injected scale": lambda: inject(gradtx.scale)(x),
            "clip": lambda: gradtx.clip(x),
            "injected clip": lambda: inject(gradtx.clip)(x),
            "trace": lambda: gradtx.trace(self.decay),
            "sgd": lambda: gradtx.sgd(x, self.decay),
            "keras sgd": lambda: gradtx.sgd(x, self.decay, lr_in_momentum=True),
            "accumulate": lambda: gradtx.accumulate(WINDOW),
            "data_parallel": lambda: gradtx.data_parallel("i"),
            "loss scale": lambda: gradtx.dynamic_loss_scale(256),
        }[self.kind]()
        return tx if self.mask == "abc" else gradtx.masked(tx, gradtx.select(*self.mask))

    def run(self, g, weight):
        """The gradient that goes on, or `None` within a window."""
        if self.kind == "accumulate":
            self.total, self.weight = self.total + weight * g, self.weight + weight
            self.seen += 1
            if self.seen < WINDOW:
                return None
            mean = self.total / self.weight
            self.total, self.weight, self.seen = 0.0, 0.0, 0
            return mean
        if self.kind in ("clip", "injected clip"):
            return np.where(self.chosen, np.clip(g, -self.value, self.value), g)
        if self.kind == "keras sgd":
            g = g * self.factor
        if self.kind in ("trace", "sgd", "keras sgd"):
            self.total = self.decay * self.total + self.chosen * g
            g = np.where(self.chosen, self.total, g)
        return g if self.kind == "keras sgd" else g * self.factor


def model_updates(stages, calls, weighted):
    updates = []
    for t in calls:
        weights = WEIGHTS[t] if weighted else np.full(SHARDS, 1 / SHARDS)
        g = np.average(GRADS[t], axis=0, weights=weights)
        for stage in stages:
            g = None if g is None else stage.run(g, weights.sum())
        updates.append(np.zeros((3, 2)) if g is None else g)
    return np.array(updates)


def units(stages):
    """For each stage, the product of the factors that its sum has been through."""
    found, product = {}, np.ones((3, 1))
    for stage in stages:
        found[stage.number] = product * stage.factor if stage.kind == "keras sgd" else product
        product = product * stage.factor
    return found


def is_valid(stages):
    """Nothing but linear stages sees one replica's gradient, and only `accumulate` a scaled one."""
    kinds = [stage.kind for stage in stages]
    descending = "".join(stage.mask for stage in stages if stage.kind.endswith("sgd"))
    if len(set(descending)) < len(descending):
        return False  # Two learning rates for one leaf are refused.
    for wrapper in {"accumulate", "data_parallel"}.intersection(kinds):
        if {"trace", *FACTORS}.isdisjoint(kinds[kinds.index(wrapper) :]):
            return False  # So is a wrapper with nothing to control.
    for single in "data_parallel", "loss scale":
        if single in kinds and not set(kinds[: kinds.index(single)]) <= set(SINGLES):
            return False
    return all(kinds.count(single) <= 1 for single in SINGLES)


@st.composite
def edited_chains(draw):
    singles = draw(st.permutations(SINGLES))[: draw(st.integers(0, 3))]
    old = [Stage(kind, i) for i, kind in enumerate(singles)]
    for i in range(3, 3 + draw(st.integers(1, 4))):
        kind, mask = draw(st.sampled_from(BODY)), draw(st.sampled_from(MASKS))
        old.append(Stage(kind, i, mask, is_set=kind.startswith("injected")))
    assume(is_valid(old))
    # Taking one stage away and adding another of its kind is a change of a hyperparameter, which
    # rightly loads in silence. So a case either adds or removes.
    edits = ["swap", "move", "mask", "lr_in_momentum", draw(st.sampled_from(["add", "remove"]))]
    new = copy.deepcopy(old)
    for number, edit in enumerate(draw(st.permutations(edits))[: draw(st.integers(1, 3))], 7):
        stages = copy.deepcopy(new)
        i, j = (draw(st.integers(0, len(stages) - 1)) for _ in range(2))
        if edit == "swap":
            stages[i], stages[j] = stages[j], stages[i]
        elif edit == "move":
            stages.insert(j, stages.pop(i))
        elif edit == "remove":
            del stages[i]
        elif edit == "add":
            kind = draw(st.sampled_from(BODY + SINGLES))
            mask = "abc" if kind in SINGLES else draw(st.sampled_from(MASKS))
            stages.insert(i, Stage(kind, number, mask))
        elif edit == "mask" and stages[i].kind in BODY:
            stages[i].mask = draw(st.sampled_from(MASKS))
        elif edit == "lr_in_momentum":
            stages[i].kind = {"sgd": "keras sgd", "keras sgd": "sgd"}.get(
                stages[i].kind, stages[i].kind
            )
        if stages and is_valid(stages):
            new = stages
    return old, new


class Job:
    def __init__(self, stages, replicas, weighted):
        kinds = [stage.kind for stage in stages]
        self.tx, self.weighted = gradtx.chain(*(stage.build() for stage in stages)), weighted
        self.n = replicas if "data_parallel" in kinds else 1
        self.scale = 256 if "loss scale" in kinds else 1
        self.like = jax.eval_shape(jax.vmap(self.init, axis_name="i"), np.zeros(self.n))

    def init(self, _):
        return self.tx.init(PARAMS)

    def run(self, calls, state=None):
        """The updates of the first replica and the state. The replicas share out the shards."""
        weights = WEIGHTS[calls] if self.weighted else np.ones((len(calls), SHARDS))
        weights = weights.reshape(len(calls), self.n, -1)
        grads = GRADS[calls].reshape(*weights.shape, 3, 2) * weights[..., None, None]
        totals = weights.sum(2)
        grads = self.scale * grads.sum(2) / totals[..., None, None]

        def call(state, batch):
            g, extra = dict(zip(PARAMS, batch[0], strict=True)), {"weight": batch[1]}
            updates, state = self.tx.update(g, state, PARAMS, **(extra if self.weighted else {}))
            return state, jnp.stack(list(updates.values()))

        def replica(state, grads, totals):
            state = halved(self.init(None)) if state is None else state
            return jax.lax.scan(call, state, (grads, totals))

        state, updates = jax.jit(jax.vmap(replica, (0, 1, 1), axis_name="i"))(state, grads, totals)
        return updates[0], state


def halved(state):
    def halve(path, x):
        return x / 2 if path[1].key == "hyperparams" else x

    return jax.tree_util.tree_map_with_path(halve, state)


def continues(chains, replicas, weighted, path):
    """Checks one case. Returns whether the load was silent."""
    old, new = copy.deepcopy(chains)
    kinds = [{stage.kind for stage in stages} for stages in chains]
    weighted = weighted and all(x & {"accumulate", "data_parallel"} for x in kinds)
    first, second = Job(old, replicas[0], weighted), Job(new, replicas[1], weighted)
    updates, state = first.run(range(BEFORE))
    np.testing.assert_allclose(updates, model_updates(old, range(BEFORE), weighted), 1e-4, 1e-5)

    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", UserWarning)
        try:
            if path:
                gradtx.save_state(path, first.tx, state, PARAMS)
                state = gradtx.load_state(path, second.tx, PARAMS, second.like)
            else:
                arrays = gradtx.export_state(first.tx, state, PARAMS)
                state = gradtx.import_state(second.tx, arrays, PARAMS, second.like)
        except ValueError as error:
            assert "does not fit this optimizer" in str(error)
            said.append(error)
    if said:
        assert chains[0] != chains[1] or first.n != second.n, said
        return False

    owners, was, now = {stage.number: stage for stage in old}, units(old), units(new)
    for stage in new:
        if owner := owners.get(stage.number):
            stage.total = owner.total * now[stage.number] / was[stage.number]
            stage.weight, stage.seen = owner.weight, owner.seen
    calls = range(BEFORE, BEFORE + AFTER)
    expected = model_updates(new, calls, weighted)
    np.testing.assert_allclose(second.run(calls, state)[0], expected, 1e-4, 1e-5)
    return True


@pytest.mark.sweep
def test_an_edit_continues_the_trajectory_or_is_said(tmp_path):
    silent = []

    @settings(
        max_examples=250,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # Each attempt at shrinking would compile two programs.
        suppress_health_check=list(HealthCheck),
    )
    @given(
        edited_chains().filter(lambda chains: chains[0] != chains[1] or len(chains[0]) > 4),
        st.tuples(*[st.sampled_from([4, 2, 1])] * 2),
        st.booleans(),
        st.sampled_from([None, tmp_path / "state"]),
    )
    def check(chains, replicas, weighted, path):
        silent.append(continues(chains, replicas, weighted, path))

    check()
    assert np.mean(silent) > 0.3  # Refusing everything would be no answer.
