"""Optimizers as plain data."""

import inspect
import json
import math
import tomllib
import warnings

import jax
import jax.numpy as jnp
import optax
import pytest
import yaml

import gradtx
from gradtx import chain, from_config, select, to_config
from gradtx._config.hints import folded
from gradtx._spec.values import CONSTRUCTORS
from tests.cases import CASES

ADAM, RAMP = gradtx.adam(1e-3), gradtx.linear_schedule(0.0, 1.0, 10)
CYCLE = {"init_value": 0.0, "peak_value": 1e-5, "warmup_steps": 1, "decay_steps": 5}
SGD = {"name": "sgd", "learning_rate": 0.1}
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


def injected(name, **arguments):
    return {"name": "inject_hyperparams", "inner_factory": name, "arguments": arguments}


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
    assert len(to_config(from_config(["zero_nans"] * 200))["stages"]) == 200


DEEPEST = {
    "guards": ["skip_nonfinite"] * 195,
    "packed": ["packed"] * 162,
    "accumulate": [{"name": "accumulate", "k": 2}] * 48,
    "mixed": ["fused"] * 69 + [{"name": "accumulate", "k": 2}] * 31,
}


@pytest.mark.mostly_swept("guards", "accumulate")
@pytest.mark.parametrize("name", DEEPEST)
def test_as_many_wrappers_as_are_allowed_can_run_and_one_more_is_refused(name):
    with warnings.catch_warnings(action="error"):
        tx = from_config([*DEEPEST[name], SGD])
    w = jnp.ones(2)
    assert jax.eval_shape(tx.step, w, tx.init(w), w)[0].shape == (2,)
    with pytest.raises(ValueError, match="wrappers.*limit is 195"):
        from_config([DEEPEST[name][0], *DEEPEST[name], SGD])


def test_wrappers_round_a_group_count_with_those_inside():
    guards = ["skip_nonfinite"] * 100
    group = {"name": "partition", "transforms": {"a": [*guards, SGD]}, "param_labels": "a"}
    with pytest.raises(ValueError, match="under 196 wrappers or more"):
        from_config([*guards, group])


@pytest.mark.parametrize(
    "config, key",
    [
        ({"name": "muon", "learning_rate": 0.1, "ns_steps": "1e7"}, "ns_steps"),
        ({"name": "scale_by_muon", "ns_coeffs": [3, -4, 2], "ns_steps": 1e15}, "ns_steps"),
        (injected("scale_by_muon", ns_steps=10_001), "arguments.ns_steps"),
        ({"name": "accumulate", "k": 2**31}, "k"),
        ({"name": "scale_by_soap", "precondition_frequency": 1e12}, "precondition_frequency"),
        ({"name": "dynamic_loss_scale", "growth_interval": 10**400}, "growth_interval"),
    ],
)
def test_a_size_that_cannot_run_is_refused(config, key):
    with pytest.raises(ValueError, match=f"config.{key} is above its limit of [0-9,]+"):
        from_config(config)


def test_a_large_size_that_costs_nothing_is_read():
    assert from_config({"name": "packed", "max_size": 1e12}) == gradtx.packed(10**12)
    assert from_config({"name": "accumulate", "k": 2**31 - 1}) == gradtx.accumulate(2**31 - 1)
    whole_table = {"name": "scale_by_muon", "ns_coeffs": "dion", "ns_steps": 1e7}
    assert from_config(whole_table) == gradtx.scale_by_muon("dion")


@pytest.mark.parametrize(
    "config, key",
    [
        ({"name": "clip_by_global_norm", "max_norm": 0}, "max_norm"),
        ({"name": "clip", "Max-Delta": "0.0"}, "max_delta"),
        ({"name": "adafactor", "clipping_threshold": 0}, "clipping_threshold"),
        ({"name": "skip_spikes", "max_norm": 0}, "max_norm"),
        (injected("clip_by_norm", max_norm=0), "arguments.max_norm"),
    ],
)
def test_a_typed_clip_at_zero_is_refused(config, key):
    with pytest.raises(ValueError, match=rf"`{key.split('.')[-1]}` of \w+ is 0.*write `inf`"):
        from_config([config, SGD])


def test_a_zero_typed_into_a_written_config_is_refused():
    config = to_config(chain(gradtx.clip(1.0), ADAM))
    config["stages"][0]["max_delta"] = 0
    with pytest.raises(ValueError, match="`max_delta` of clip is 0"):
        from_config(config)


@pytest.mark.filterwarnings("error")
def test_a_clip_at_zero_opens_as_to_config_has_always_written_it():
    stored = """{"name": "chain", "stages": [
        {"max_norm": 0.0, "name": "clip_by_global_norm"}, {"name": "sgd", "learning_rate": 0.1}]}"""
    tx = chain(gradtx.clip_by_global_norm(0), gradtx.sgd(0.1))
    assert from_config(json.loads(stored)) == from_config(to_config(tx)) == tx


def test_other_zeros_are_read():
    with warnings.catch_warnings(action="error"):
        from_config([{"name": "clip", "max_delta": 1}, {"name": "scale_by_radam", "threshold": 0}])


@pytest.mark.parametrize(
    "config, hint",
    [
        ({"name": "adamw", "betas": [0.9, 0.95]}, "'betas'. Write its numbers as 'b1', 'b2'. It"),
        ({"name": "adan", "betas": [0.9, 0.9, 0.9]}, "as 'b1', 'b2', 'b3'"),
        ({"name": "muon", "betas": [0.9, 0.95]}, "'adam_b1', 'adam_b2'"),
        ({"name": "sgd", "betas": [0.9, 0.95]}, "'betas'. It takes"),
        ({"name": "adam", "beta_2": 0.9}, "Nearest: 'b2'\\."),
        ({"name": "adam", "epsilon": 0.1}, "Nearest: 'eps'\\."),
        ({"name": "adamw", "wd": 0.1}, "Nearest: 'weight_decay'\\."),
        ({"name": "rmsprop", "alpha": 0.9}, "Nearest: 'decay'\\."),
        ({"name": "muon", "momentum": 0.9}, "Nearest: 'beta'\\."),
        ({"name": "adam", "global_clipnorm": 1}, "the stage 'clip_by_global_norm'"),
        ({"name": "adam", "params": {"lr": 1}}, "beside `name`"),
        ({"type": "AdamW", "lr": 1}, "`name` in place of `type`"),
        ({"_target_": "optax.adamw"}, "`name` in place of `_target_`"),
        (SGD | {"learning_rate": {"type": "noam_schedule"}}, "`name` in place of `type`"),
        ({"model": {}, "optimizer": SGD}, "what is under `optimizer`"),
        ({"name": "torch.optim.AdamW"}, "Write 'adamw'. Its arguments and defaults differ"),
        ({"name": "optax.contrib.muon"}, "Write 'muon'.$"),
    ],
)
def test_other_libraries_spellings_get_the_right_hint(config, hint):
    with pytest.raises(ValueError, match=hint):
        from_config(config)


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
