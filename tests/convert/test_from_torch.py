"""Carrying on from recorded PyTorch optimizers."""

import copy
import json
from pathlib import Path

import jax
import numpy as np
import pytest

import gradtx
import gradtx.optax
from gradtx import from_torch, select
from tests.helpers import assert_close, assert_same_bits, train

RECORDS = json.loads((Path(__file__).parents[1] / "fixtures" / "torch_states.json").read_text())
FLAX = {"names": lambda name: name.replace(".weight", "/kernel").replace(".", "/")}
FLAX |= {"transpose": select("*/kernel")}
MUON = gradtx.muon(0.05, eps=1e-7, bias_correction=False, muon_mask=select("*/kernel"))
OURS = {
    "Adadelta": gradtx.adadelta(1.0, eps=1e-3),
    "Adafactor": gradtx.adafactor(0.05, min_dim_size_to_factor=1),
    "Adagrad": gradtx.adagrad(0.05, 0, 1e-10, eps_in_sqrt=False),
    "AdamW": gradtx.chain(gradtx.skip_nonfinite(), gradtx.adamw(0.05, weight_decay=0.1)),
    "Adamax": gradtx.adamax(0.05),
    "AMSGrad": gradtx.amsgrad(0.05, b2=0.8, max_raw=True),
    "Muon": gradtx.partition({"a": MUON, "default": gradtx.adam(0.05)}, {"a": select("*/kernel")}),
    "NAdam": gradtx.nadam(0.05, momentum_decay=0.004),
    "RAdam": gradtx.radam(0.05, b2=0.9),
    "RMSprop": gradtx.rmsprop(
        0.01, 0.99, momentum=0.5, centered=True, eps_in_sqrt=False, lr_in_momentum=False
    ),
    "SGD": gradtx.sgd(0.05, 0.9, dampening=0.3),
    "SparseAdam": gradtx.adam(0.05, eps_hat=True),
}
ADAM = gradtx.adam(0.05)
SWAPPED = ["square/kernel", "wide/kernel", "tall/kernel", "tall/bias"]


def as_flax(tensors):
    tree = {}
    for name, x in tensors.items():
        layer, kind = name.split(".")
        x = np.array(x, np.float32)
        leaf = {"kernel": x.swapaxes(-1, -2)} if kind == "weight" else {kind: x}
        tree[layer] = tree.get(layer, {}) | leaf
    return tree


PARAMS = as_flax(RECORDS["AdamW"]["params"])


def state_dict(name):
    return copy.deepcopy(RECORDS[name]["state_dicts"][0])


@pytest.mark.parametrize("name", OURS)
def test_training_continues_as_in_pytorch(name):
    record, params = RECORDS[name], as_flax(RECORDS[name]["params"])
    state = from_torch(OURS[name], record["state_dicts"], params, **FLAX)
    after, _ = train(OURS[name], params, as_flax(RECORDS["grads"]), state)
    assert_close(after, as_flax(record["after"]))


def test_every_way_to_give_names():
    expected, numbered = from_torch(ADAM, state_dict("AdamW"), PARAMS, **FLAX), state_dict("AdamW")
    assert gradtx.metrics(expected)["step"] == 7
    named = numbered["param_groups"][0].pop("param_names")
    paths = [FLAX["names"](name) for name in named]
    for source, names in (
        (numbered, paths),
        (numbered, dict(enumerate(paths))),
        (state_dict("AdamW"), dict(zip(named[:3], paths, strict=False))),
    ):
        state = from_torch(ADAM, source, PARAMS, names=names, convert=lambda path, x: x.T)
        assert_same_bits(state, expected)


def test_tensors_and_convolution_kernels():
    class Tensor:
        """Like a bfloat16 tensor on a device, it refuses to become an array straight away."""

        dtype = "torch.bfloat16"

        def detach(self):
            return self

        cpu = detach

        def float(self):
            return weight

    weight = np.arange(120, dtype=np.float32).reshape(5, 4, 3, 2)
    source = {
        "state": {0: {"momentum_buffer": Tensor()}},
        "param_groups": [{"params": [0], "dampening": 0}],
    }
    state = from_torch(OURS["SGD"], source, [np.zeros((3, 2, 4, 5), "f")], transpose=True)
    assert state["trace"]["trace"][0][2, 1, 3, 4] == weight[4, 3, 2, 1]


def test_parameters_that_lag_behind():
    source = state_dict("NAdam")
    source["state"]["0"] |= {"step": 2, "mu_product": 0.2}
    with pytest.raises(ValueError, match="have taken 2 steps, but 'adam'.*is 7.*count_per_leaf"):
        from_torch(OURS["NAdam"], source, PARAMS, **FLAX)
    del source["state"]["3"]
    with pytest.raises(ValueError, match="'tall/bias', 'tall/kernel' have taken 0, 2 steps"):
        from_torch(OURS["NAdam"], source, PARAMS, **FLAX)
    tx = gradtx.chain(gradtx.count_per_leaf(), OURS["NAdam"])
    state = from_torch(tx, source, PARAMS, **FLAX)["adam"]
    assert state["count"] == 7 and not state["nu"]["tall"]["bias"].any()
    assert sorted(jax.tree.leaves(state["leaf_count"])) == [0, 2, 7, 7]
    assert np.float32(0.2) in jax.tree.leaves(state["leaf_momentum_product"])


@pytest.mark.filterwarnings("error::UserWarning")
def test_lagging_parameters_need_no_counts_where_nothing_is_corrected():
    source = state_dict("Adagrad")
    source["state"]["0"] |= {"step": 2}
    del source["state"]["3"]
    assert from_torch(OURS["Adagrad"], source, PARAMS, **FLAX)["adagrad"]["count"] == 7


def test_a_dampened_momentum_that_has_not_started_needs_its_own_count():
    """PyTorch does not dampen a parameter's first gradient, however late it comes."""
    source, tx = state_dict("SGD"), gradtx.sgd(1.0, 0.9, dampening=0.75)
    assert from_torch(tx, source, PARAMS, **FLAX)["trace"]["count"] == 1
    del source["state"]["3"]
    with pytest.raises(ValueError, match="'tall/bias' have taken 0 steps.*count_per_leaf"):
        from_torch(tx, source, PARAMS, **FLAX)
    tx = gradtx.chain(gradtx.count_per_leaf(), tx)
    state = from_torch(tx, source, PARAMS, **FLAX)
    assert sorted(jax.tree.leaves(state["trace"]["leaf_count"])) == [0, 1, 1, 1]
    updates, _ = jax.jit(tx.update)(jax.tree.map(np.ones_like, PARAMS), state)
    assert (updates["tall"]["bias"] == -1).all()


def test_a_schedule_needs_the_step_where_pytorch_keeps_none():
    tx = gradtx.sgd(gradtx.linear_schedule(1.0, 0.0, 8), 0.9)
    with pytest.raises(ValueError, match="Pass `step=`"):
        from_torch(tx, state_dict("SGD"), PARAMS, **FLAX)
    found = gradtx.metrics(from_torch(tx, state_dict("SGD"), PARAMS, step=7, **FLAX))
    assert jax.device_get(found) == {"step": 7, "learning_rate": 0.25}


@pytest.mark.parametrize(
    "tx, source, options, message",
    [
        (ADAM, "ASGD", FLAX, "no counterpart of PyTorch's ASGD"),
        (gradtx.rprop(0.1), "Rprop", FLAX, "no counterpart of PyTorch's Rprop"),
        (ADAM, "RAdam", FLAX, "expected the slots of 'adam', but found those of 'radam'"),
        (ADAM, "AMSGrad", FLAX, "found those of 'amsgrad'"),
        (gradtx.amsgrad(0.1), "AMSGrad", FLAX, "needs `max_raw=True`"),
        (gradtx.nadam(0.1), "NAdam", FLAX, "needs `momentum_decay=0.004`"),
        (
            gradtx.rmsprop(0.1, 0.99, centered=True, momentum=0.5),
            "RMSprop",
            FLAX,
            "lr_in_momentum=False",
        ),
        (ADAM, "AdamW", {}, "'tall.weight', .* no place in `params`.*'tall/kernel'"),
        (
            ADAM,
            "AdamW",
            {"names": FLAX["names"]},
            "'square/kernel'.*whether or not they are transposed",
        ),
        (gradtx.adam(0.1, b2=0.95), "AdamW", FLAX, "needs `b2=0.999`"),
        (gradtx.sgd(0.1, 0.5), "SGD", FLAX, "needs `decay=0.9`"),
        (gradtx.muon(0.1, muon_mask=select("*/kernel")), "Muon", FLAX, "`bias_correction=False`"),
        (
            ADAM,
            "AdamW",
            FLAX | {"names": SWAPPED},
            "gives PyTorch's 'tall.weight' the path 'square/",
        ),
        (ADAM, "AdamW", FLAX | {"transpose": False}, r"expected \(2, 3\), but found \(3, 2\)"),
        (ADAM, "AdamW", {"names": ["tall/bias"]}, "1 paths for PyTorch's 4"),
        (ADAM, "AdamW", {"names": ["tall/bias"] * 4}, "several .* the path 'tall/bias'"),
        (ADAM, "AdamW", {"names": [None] * 3 + ["tall/bias"]}, "missing: 'adam/mu/square/kernel'"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_refusals(tx, source, options, message):
    with pytest.raises(ValueError, match=f"(?s)^from_torch: .*{message}"):
        from_torch(tx, state_dict(source), PARAMS, **options)


def test_into_a_chain_of_the_drop_in():
    state = from_torch(gradtx.optax.adam(0.05), state_dict("AdamW"), PARAMS, **FLAX)
    assert_same_bits(
        state[0]._asdict(), from_torch(ADAM, state_dict("AdamW"), PARAMS, **FLAX)["adam"]
    )


def test_a_maximizing_optimizer_is_refused():
    source = state_dict("AdamW")
    source["param_groups"][0]["maximize"] = True
    with pytest.raises(ValueError, match="`maximize=True`.*negated"):
        from_torch(ADAM, source, PARAMS, **FLAX)


def test_a_models_state_dict_is_refused():
    with pytest.raises(ValueError, match="an optimizer's `state_dict.*the keys 'tall.weight'"):
        from_torch(ADAM, RECORDS["SGD"]["params"], PARAMS)


def as_apex(source):
    """The same state as Apex's FusedAdam has it."""
    (group,) = source["param_groups"]
    kept = {key: group[key] for key in ("params", "param_names")}
    settings = {"lr": 0.05, "betas": (0.9, 0.999), "weight_decay": 0.1, "bias_correction": True}
    (step,) = {state.pop("step") for state in source["state"].values()}
    return source | {"param_groups": [kept | settings | {"step": step}]}


def test_another_packages_adam():
    expected = from_torch(ADAM, state_dict("AdamW"), PARAMS, **FLAX)
    source = as_apex(state_dict("AdamW"))
    assert_same_bits(from_torch(ADAM, source, PARAMS, **FLAX), expected)
    del source["param_groups"][0]["step"]
    with pytest.raises(ValueError, match="Pass `step=`"):
        from_torch(ADAM, source, PARAMS, **FLAX)
    assert_same_bits(from_torch(ADAM, source, PARAMS, step=7, **FLAX), expected)
    for state in source["state"].values():
        del state["exp_avg_sq"]  # As in Lion.
    with pytest.raises(ValueError, match="no counterpart .* whose state has 'exp_avg'"):
        from_torch(ADAM, source, PARAMS, **FLAX)


@pytest.mark.parametrize("source", ["RAdam", "nothing yet"])
def test_fresh_moments_start_their_own_count(source):
    old = state_dict("RAdam")
    for state in old["state"].values():
        state["step"] = 10_000
    if source == "RAdam":
        with pytest.warns(UserWarning, match="Started afresh"):
            state = from_torch(ADAM, old, PARAMS, partial=True, **FLAX)
    else:
        state = from_torch(ADAM, state_dict("AdamW") | {"state": {}}, PARAMS, step=10_000, **FLAX)
    assert gradtx.metrics(state)["step"] == 10_000
    after, _ = train(ADAM, PARAMS, jax.tree.map(lambda x: np.ones((12, *x.shape)), PARAMS), state)
    assert_close(after, jax.tree.map(lambda x: x - 12 * 0.05, PARAMS))
