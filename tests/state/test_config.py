"""Optimizers as plain data."""

import inspect
import json
import math
import tomllib

import jax
import jax.numpy as jnp
import optax
import pytest
import yaml

import gradtx
from gradtx import chain, from_config, select, to_config
from gradtx._core.values import CONSTRUCTORS
from gradtx._state.config_reader import folded
from tests.cases import CASES

ADAM, RAMP = gradtx.adam(1e-3), gradtx.linear_schedule(0.0, 1.0, 10)
CYCLE = {"init_value": 0.0, "peak_value": 1e-5, "warmup_steps": 1, "decay_steps": 5}
HOLD_CODE = ("constrain", "foreign", "stateless")
AWKWARD = {
    "infinity": gradtx.clip_by_global_norm(math.inf, ord=math.inf),
    "none": gradtx.skip_spikes(None, 10.0),
    "numeric keys": gradtx.sgd(gradtx.piecewise_constant_schedule(1e-8, {10: 0.5, 2.5: 0.1})),
    "arithmetic": gradtx.sgd(0.1 * RAMP + gradtx.join_schedules([RAMP, 1e-9], [math.inf])),
    "cycles": gradtx.sgd(gradtx.sgdr_schedule([CYCLE, CYCLE])),
    "selectors": gradtx.freeze(~select("a", "1e3") & (select(min_ndim=2) | select("none"))),
    "mask tree": gradtx.freeze({"name": True, "b": (False, None), "c": {0: [True]}}),
    "labels": gradtx.multi_transform({0: ADAM, 1: gradtx.identity()}, {"name": 0, "b": 1}),
    "labels like words": gradtx.partition({"none": ADAM, "1": ADAM}, {"name": "none", "x": "1"}),
    "named": gradtx.named_chain(("clip", gradtx.clip(1.0)), ("main", ADAM)),
    "axes": chain(gradtx.data_parallel(("a", "b")), gradtx.data_parallel("c", True), ADAM),
    "injected": gradtx.inject_hyperparams(gradtx.adam, "eps", "float32")(RAMP, b1=0.5),
    "tuples": gradtx.prodigy(betas=(0.5, 1e-5)),
    "key": gradtx.add_noise(0.1, 0.5, jax.random.key(3)),
    "matrices": gradtx.muon(
        0.1,
        "dion",
        muon_weight_dimension_numbers={"w": gradtx.MuonDimensionNumbers(1, 0), "b": None},
    ),
    "array": gradtx.scale(jnp.float32(0.5)),
    "schedule": RAMP,
}


def as_toml(x):
    if isinstance(x, dict):
        return "{" + ", ".join(f"{json.dumps(k)} = {as_toml(v)}" for k, v in x.items()) + "}"
    return f"[{', '.join(map(as_toml, x))}]" if isinstance(x, list) else json.dumps(x)


@pytest.mark.parametrize("name", [name for name in CASES | AWKWARD if name not in HOLD_CODE])
def test_round_trip_through_every_format(name):
    tx = (CASES | AWKWARD)[name]
    config = to_config(tx)
    text = json.dumps(config, allow_nan=False)
    for read in (
        json.loads(text),
        yaml.safe_load(text),  # Reads 1e-08 as a string.
        yaml.safe_load(yaml.safe_dump(config, sort_keys=False)),
        tomllib.loads(f"tx = {as_toml(config)}")["tx"],
    ):
        assert from_config(read) == tx
        assert to_config(from_config(read)) == config


def test_every_constructor_can_be_told_apart():
    assert len(set(map(folded, CONSTRUCTORS))) == len(CONSTRUCTORS)
    for build in CONSTRUCTORS.values():
        keys = ["name", *map(folded, inspect.signature(build).parameters)]
        assert len(set(keys)) == len(keys), build


def test_a_file_typed_by_hand():
    config = yaml.safe_load("""
        - skip-nonfinite
        - {Name: Accumulate, k: 4.0}
        - {name: MasterWeights, bits: "24"}
        - {name: clip_by_global_norm, max-norm: 1, ord: Inf}
        - name: partition
          transforms:
            Head: [{name: clip, max_delta: .inf}, {name: SGD, learning_rate: 1e-2, momentum: None}]
            default:
              name: " AdamW"
              Learning_Rate:
                name: piecewise_constant_schedule
                init_value: 1e-3
                boundaries_and_scales: {1e3: 1e-1, "2_000": 0.5}
              nesterov: "True"
              mu_dtype: BFloat16
              decay_mode: Cautious
          param_labels: {Head: {name: select, patterns: head/*}}
    """)
    rate = gradtx.piecewise_constant_schedule(1e-3, {1000: 0.1, 2000: 0.5})
    groups = {
        "Head": chain(gradtx.clip(math.inf), gradtx.sgd(0.01)),
        "default": gradtx.adamw(rate, mu_dtype=jnp.bfloat16, nesterov=True, decay_mode="cautious"),
    }
    assert from_config(config) == chain(
        gradtx.skip_nonfinite(),
        gradtx.accumulate(4),
        gradtx.master_weights(24),
        gradtx.clip_by_global_norm(1.0, ord=math.inf),
        gradtx.partition(groups, {"Head": select("head/*")}),
    )


@pytest.mark.parametrize(
    "config, message",
    [
        ({"name": "adamww"}, "config: there is no 'adamww'. Nearest: 'adamw'"),
        (["identity", {"name": "adam", "lr": 1}], r"config\[1\]: .*'lr'. Nearest: 'learning_rate'"),
        ({"name": "adamw", "wieght_decay": 1}, "Nearest: 'weight_decay'"),
        ({"name": "adam", "b1": 0.9, "B1": 0.8}, "`b1` twice"),
        ({"name": "adam"}, "missing a required argument: 'learning_rate'"),
        ({"name": "adam", "learning_rate": "0,001"}, "'0,001' is a string"),
        ({"name": "adam", "learning_rate": "nan"}, "must be a number"),
        ({"name": "adam", "learning_rate": {"peak": 1}}, "or a schedule with a `name`"),
        ({"name": "adam", "learning_rate": "linear_schedule"}, "is a string"),
        ({"name": "adam", "learning_rate": {"name": "select"}}, "learning_rate must be a schedule"),
        ({"name": "adam", "learning_rate": 10**400}, "too large"),
        ({"name": "accumulate", "k": 2.5}, "whole number"),
        ({"type": "adam"}, "with a `name`.*only the keys 'type'"),
        (None, "but is None"),
        ({"name": "none"}, "not a transform"),
        ({"name": "os.system", "command": "ls"}, "there is no 'os.system'"),
        ({"name": "constrain", "fn": "os.system"}, "must be a function"),
        ({"name": "constrain", "fn": print}, "plain data"),
        ({"name": "inject_hyperparams", "inner_factory": "eval"}, "there is no 'eval'"),
        (["skip_nonfinite"] * 201, "more than 200 stages"),
    ],
)
def test_errors_say_where_and_what(config, message):
    with pytest.raises((TypeError, ValueError), match=f"^from_config: .*{message}"):
        from_config(config)


def test_limits():
    nested, cycle, bomb = "identity", [], ["identity"]
    for _ in range(100):
        nested = [nested]
    assert from_config(nested) == gradtx.identity()
    cycle.append(cycle)
    for config in [nested], cycle:
        with pytest.raises(ValueError, match="deeper than the limit of 100"):
            from_config(config)
    for _ in range(30):
        bomb = [bomb] * 9
    with pytest.raises(ValueError, match="more than 100,000 values"):
        from_config(bomb)
    assert len(to_config(from_config(["skip_nonfinite"] * 200))["stages"]) == 200


@pytest.mark.parametrize(
    "tx, message",
    [
        (CASES["foreign"], r"config.stages\[0\] is a foreign stage"),
        (CASES["constrain"], r"config.stages\[1\].fn is"),
        (optax.adam(0.1), "config is a foreign stage"),
        (gradtx.adam(lambda t: 0.1), "config.learning_rate is the function `<lambda>`"),
        (gradtx.inject_hyperparams(optax.sgd)(0.1), "inner_factory is the function `sgd`"),
    ],
    ids=["chained", "constraint", "alone", "schedule", "factory"],
)
def test_code_is_refused(tx, message):
    with pytest.raises(ValueError, match=message):
        to_config(tx)


def test_a_traced_value_is_refused():
    with pytest.raises(ValueError, match="learning_rate is a traced value"):
        jax.eval_shape(lambda rate: to_config(gradtx.sgd(rate)), 0.1)
