"""What gradtx leaves to Optax gives the same results inside `gradtx.chain`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import gradtx
from tests.helpers import assert_close, gradients, random_tree, train


def rosenbrock(params, steepness):
    return steepness * (params["y"] - params["x"] ** 2) ** 2 + (1 - params["x"]) ** 2


def minimise(tx, steps, value_and_grad):
    def step(carry, _):
        params, state = carry
        value, grad = value_and_grad(params, state)
        extra = {"value": value, "grad": grad, "value_fn": rosenbrock, "steepness": 10.0}
        updates, state = tx.update(grad, state, params, **extra)
        return (optax.apply_updates(params, updates), state), None

    start = {"x": jnp.float32(-1), "y": jnp.float32(1)}
    return jax.jit(lambda p: jax.lax.scan(step, (p, tx.init(p)), length=steps)[0][0])(start)


def test_lbfgs_finds_the_minimum_and_reuses_its_line_search():
    tx = gradtx.chain(gradtx.skip_nonfinite(), optax.lbfgs())
    cached = optax.value_and_grad_from_state(rosenbrock)
    found = minimise(tx, 25, lambda params, state: cached(params, 10.0, state=state))
    assert_close(found, {"x": np.ones(()), "y": np.ones(())}, 1e-3)


def test_a_line_search_scales_a_gradtx_step():
    search = optax.scale_by_backtracking_linesearch(10)
    ours, theirs = (
        minimise(
            lib.chain(lib.sgd(1.0), search), 5, lambda p, _: jax.value_and_grad(rosenbrock)(p, 10.0)
        )
        for lib in (gradtx, optax)
    )
    assert_close(ours, theirs)
    assert rosenbrock(ours, 10.0) < 4


def on_even_steps(step):
    return step % 2 == 0


OTHERS = {
    "acprop": contrib.acprop(0.1),
    "adopt": contrib.adopt(0.1),
    "apply_every": optax.apply_every(2),
    "cocob": contrib.cocob(),
    "conditionally_mask": optax.conditionally_mask(optax.sgd(0.1, 0.9), on_even_steps),
    "conditionally_transform": optax.conditionally_transform(optax.scale(2.0), on_even_steps),
    "dadapt_adamw": contrib.dadapt_adamw(),
    "dog": contrib.dog(),
    "dowg": contrib.dowg(),
    "flatten": optax.flatten(optax.sgd(0.1, 0.9)),
    "galore": contrib.galore(0.1, rank=2),
    "madgrad": contrib.madgrad(0.1),
    "mechanize": contrib.mechanize(optax.sgd(0.1)),
    "momo": contrib.momo(),
    "optimistic_adam_v2": optax.optimistic_adam_v2(0.1),
    "optimistic_gradient_descent": optax.optimistic_gradient_descent(0.1),
    "sam": contrib.sam(optax.sgd(0.1), optax.chain(contrib.normalize(), optax.sgd(0.01))),
    "scale_by_distance_over_gradients": optax.scale_by_distance_over_gradients(),
    "simplified_ademamix": contrib.simplified_ademamix(0.1),
}


@pytest.mark.mostly_swept("apply_every", "flatten", "mechanize", "momo", "sam")
@pytest.mark.parametrize("name", OTHERS)
def test_other_transforms(name):
    params, grads = random_tree(0, (3, 4)), gradients(4, (3, 4))
    extra = {"value": np.ones(4, np.float32)} if name == "momo" else {}
    ours, theirs = (
        train(lib.chain(lib.scale(0.5), OTHERS[name]), params, grads, **extra)[0]
        for lib in (gradtx, optax)
    )
    assert_close(ours, theirs)
    assert not np.array_equal(ours, params)


def test_lookahead_and_private_aggregation_go_around_a_gradtx_chain():
    """Their gradients do not have the parameters' structure or shapes, which a chain insists on."""
    params = random_tree(0, (3,))

    def lookahead(lib):
        start = optax.LookaheadParams.init_synced(params)
        return train(optax.lookahead(lib.adam(0.1), 2, 0.5), start, gradients(5, (3,)))[0]

    def private(lib):
        tx = optax.chain(contrib.differentially_private_aggregate(1.0, 0.0, 0), lib.adam(0.1))
        return train(tx, params, gradients(5, (3,), lead=(2,)))[0]

    for run in (lookahead, private):
        assert_close(run(gradtx), run(optax))
