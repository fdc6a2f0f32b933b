"""What a kernel cannot take runs through XLA, and `strict` and `summary` say why."""

import threading

import jax
import jax.numpy as jnp
import pytest

import gradtx
from gradtx import Slot, chain, select
from tests.helpers import assert_close, assert_same_bits, gradients, random_tree
from tests.kernels import EXACT, assert_steps_agree, fuse, stepper
from tests.versions import enable_x64

SHAPES = {"w": (4, 6)}
PARAMS, GRADS = random_tree(0, SHAPES), gradients(2, SHAPES)
MAIN = chain(gradtx.clip_by_global_norm(1.0), gradtx.adam(0.1))


def summed(function):
    class Summed(gradtx.Rule):
        def slots(self):
            return {"sum": Slot()}

        def apply(self, g, slots, scalars, leaf):
            slots["sum"] = slots["sum"] + function(g)
            return slots["sum"]

    return Summed()


@pytest.mark.mostly_swept("tx[0135]-*")
@pytest.mark.parametrize(
    ("tx", "dtype", "reason"),
    [
        (gradtx.muon(0.1), "float32", "a kernel cannot do"),
        (MAIN, "complex64", "complex numbers"),
        (MAIN, "float64", "no float64"),
        (summed(jnp.sin), "float32", "`sin`"),
        (summed(jnp.flip), "float32", "`rev`"),
        (summed(lambda g: g - g.mean()), "float32", "`reduce_sum`"),
        (summed(lambda g: g**9), "float32", "`integer_pow`"),
        (summed(lambda g: g.astype(jnp.float8_e4m3fn).astype(g.dtype)), "float32", "float8"),
    ],
)
def test_what_has_no_kernel(tx, dtype, reason):
    with enable_x64(dtype == "float64"):
        params, grads = random_tree(0, SHAPES, dtype), gradients(2, SHAPES, dtype)
        assert_steps_agree(tx, params, grads, strict=False, exact=True, kernels=False)
        with pytest.raises(ValueError, match=f"'w' has no kernel, because .*{reason}"):
            jax.jit(fuse(tx).step)(params, tx.init(params), params)
        (leaf,) = gradtx.summary(fuse(tx), params).leaves
    assert not leaf.fused
    assert reason in leaf.not_fused_because


@pytest.mark.sweep
def test_float32_has_kernels_when_float64_is_enabled():
    with enable_x64():
        assert_steps_agree(MAIN, PARAMS, GRADS)


def test_a_rule_that_draws_from_a_key():
    rule = summed(lambda g: g + jax.random.normal(jax.random.key(0), g.shape))
    assert_steps_agree(rule, PARAMS, GRADS, strict=False, kernels=None)


def test_a_rule_that_closes_over_a_traced_value():
    @jax.jit
    def updates(k):
        tx = fuse(summed(lambda g: k * g), strict=False)
        return tx.update(PARAMS, tx.init(PARAMS))[0]

    assert_same_bits(updates(2.0), {"w": 2 * PARAMS["w"]})


def test_summary_tells_the_leaves_apart():
    params = random_tree(0, {"w": (4, 6), "b": (6,), "frozen": (6,)})
    tx = fuse(chain(gradtx.freeze(select("frozen")), gradtx.muon(0.1)), strict=False)
    summary = gradtx.summary(tx, params)
    assert {x.path: x.fused for x in summary.leaves} == {"w": False, "b": True, "frozen": False}
    assert "no: a kernel cannot do" in repr(summary)
    assert "fused" not in repr(gradtx.summary(gradtx.muon(0.1), params))


@pytest.mark.sweep
def test_a_leaf_with_a_kernel_beside_one_without():
    shapes = SHAPES | {"b": (6,)}
    params, grads = random_tree(0, shapes), gradients(2, shapes)
    assert len(assert_steps_agree(gradtx.muon(0.1), params, grads, strict=False)) == 1


def test_outside_jit_it_changes_nothing():
    results = [stepper(tx)(PARAMS, tx.init(PARAMS), PARAMS) for tx in (fuse(MAIN), MAIN)]
    assert_same_bits(*results)


def moved(tx):
    return lambda g: tx.step({"w": g}, tx.init(PARAMS), PARAMS)[0]["w"]


TRANSFORMED = {
    "vmap": (lambda f: jax.jit(jax.vmap(f))(GRADS["w"]), "vmap"),
    "jit, then vmap": (lambda f: jax.vmap(jax.jit(f), 1)(GRADS["w"].swapaxes(0, 1)), "vmap"),
    "jvp": (lambda f: jax.jvp(jax.jit(f), (GRADS["w"][0],), (GRADS["w"][1],)), "differentiated"),
    "grad at zero": (
        lambda f: jax.jit(jax.grad(lambda g: jnp.sum(f(g) ** 2)))(0 * PARAMS["w"]),
        "differentiated",
    ),
    "grad of a checkpoint": (
        lambda f: jax.grad(lambda g: jnp.sum(jax.checkpoint(jax.jit(f))(g) ** 2))(PARAMS["w"]),
        "differentiated",
    ),
}


@pytest.mark.mostly_swept("vmap", "jvp")
@pytest.mark.parametrize("name", TRANSFORMED)
def test_under_a_transformation(name):
    run, reason = TRANSFORMED[name]
    assert_close(run(moved(fuse(MAIN, strict=False))), run(moved(MAIN)))
    with pytest.raises(ValueError, match=reason):
        run(moved(fuse(MAIN)))


def test_a_rate_can_be_learned():
    def loss(rate, wrap):
        return jnp.sum(moved(wrap(gradtx.adam(rate)))(PARAMS["w"]) ** 2)

    slope = jax.jit(jax.grad(loss), static_argnums=1)
    assert_close(slope(0.1, lambda tx: fuse(tx, strict=False)), slope(0.1, chain))


@pytest.mark.parametrize("problem", ["missing", "fails", "cannot build"])
def test_without_a_compiler_it_warns_once(problem, tmp_path, monkeypatch):
    monkeypatch.setattr("gradtx._wrappers.fusion._WARNED", threading.Event())
    names = {"missing": str(tmp_path / "cc"), "fails": "false", "cannot build": "cc -nostdinc"}
    monkeypatch.setenv("CC", names[problem])
    with pytest.warns(UserWarning, match="no working C compiler") as caught:
        for tx in MAIN, EXACT:
            assert_steps_agree(tx, PARAMS, GRADS, strict=False, kernels=False)
    assert len([x for x in caught if "compiler" in str(x.message)]) == 1
    with pytest.raises(ValueError, match="no working C compiler"):
        jax.jit(moved(fuse(MAIN)))(PARAMS["w"])


def test_a_rule_may_close_over_a_typed_key():
    key = jax.random.key(0)

    class Random(gradtx.Rule):
        elementwise = True

        def apply(self, g, slots, scalars, leaf):
            return g * jax.random.uniform(key)

    tx, g = chain(Random(), gradtx.sgd(0.1)), GRADS["w"][0]
    assert_close(jax.jit(moved(fuse(tx)))(g), jax.jit(moved(tx))(g))
