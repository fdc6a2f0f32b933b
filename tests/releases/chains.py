"""The optimizers and runs that are recorded from a release, written with its public names only.

The recorded pickles refer to this module's classes and functions, so they must keep their names.
"""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import gradtx
from gradtx import chain, select

STEPS_BEFORE, STEPS_AFTER = 5, 4  # Five calls end in the middle of a window of two or three.


class Normalized(gradtx.Rule):
    """A user's rule that has every hook, and uses everything that `leaf` offers."""

    decay: float = 0.9
    noise: float = 0.01

    elementwise = True
    sparse = False

    def slots(self):
        return {"mean": gradtx.Slot(), "peak": gradtx.Slot(0.5, nonnegative=True, exact=True)}

    def carried(self):
        return {"total": 1.0}

    def scalars(self, t, last):
        return last | {"gain": 1 / t}

    def measure(self, g, slots, scalars, leaf):
        return {"square": leaf.sum(g * g) / leaf.size}

    def conclude(self, scalars, totals):
        return scalars | {"total": scalars["total"] + totals["square"]}

    def apply(self, g, slots, scalars, leaf):
        slots["mean"] = self.decay * slots["mean"] + g / scalars["total"]
        slots["peak"] = jnp.maximum(slots["peak"], jnp.abs(g))
        noise = self.noise * leaf.normal(jnp.array([0, 7], jnp.uint32))
        return slots["mean"] / slots["peak"] + scalars["gain"] * leaf.param / leaf.norm(g) + noise


def start_sum(params):
    return {"calls": jnp.zeros((), jnp.int32), "sum": jax.tree.map(jnp.zeros_like, params)}


def update_sum(grads, state, params=None):
    total = jax.tree.map(jnp.add, state["sum"], grads)
    return total, {"calls": state["calls"] + 1, "sum": total}


def squash(w):
    return jnp.tanh(w)


def halve(updates, params):
    return jax.tree.map(lambda g: g / 2, updates)


def add_param(g, w):
    return g + w


class Run(NamedTuple):
    tx: Any
    params: Any
    replicas: int = 0
    """The length of the state's leading axis, which is mapped as "i". Zero for no such axis."""
    losses: tuple[float, ...] = (3.0, 2.0, 2.5, 2.5, 2.75, 2.25, 1.0, 1.5, 1.25)
    weighted: bool = False
    sparse: bool = False


def draw(rng, shape, dtype=jnp.float32):
    return jnp.asarray(rng.normal(size=shape).astype(dtype))


def weights(**shapes):
    rng = np.random.RandomState(0)  # NumPy promises that this generator's stream never changes.
    return {name: draw(rng, shape) for name, shape in shapes.items()}


def mixed_weights():
    params = weights(brain=(3, 8), half=(3, 8), single=(8,))
    dtypes = {"brain": jnp.bfloat16, "half": jnp.float16, "single": jnp.float32}
    return {name: jnp.asarray(np.asarray(x).astype(dtypes[name])) for name, x in params.items()}


def linen_weights():
    # Attention has a layer called "value", which is also the name of what is in a box.
    x = weights(kernel=(3, 40), bias=(40,), value=(3, 8))
    layer = {"kernel": nn.LogicallyPartitioned(x["kernel"], ("in", "out")), "bias": x["bias"]}
    return {"layers": [layer], "value": nn.Partitioned(x["value"], (None, "model"))}


def nnx_weights(annotated):
    x = weights(kernel=(3, 40), bias=(40,))
    notes = {"out_sharding": (None, "model"), "eager_sharding": False} if annotated else {}
    layer = {"kernel": nnx.Param(x["kernel"], **notes), "bias": nnx.Param(x["bias"])}
    return nnx.State({"layers": {0: layer}})


def side_by_side(**groups):
    """Gives each optimizer a matrix of its own, so that one compilation serves them all."""
    tx = gradtx.partition(groups, {name: name for name in groups})
    return Run(tx, weights(**dict.fromkeys(groups, (4, 6))))


def schedules():
    cycle = {"init_value": 0.01, "peak_value": 0.1, "warmup_steps": 1, "decay_steps": 4}
    ramp = gradtx.linear_schedule(0.1, 0.01, 10)
    return {
        "constant": gradtx.constant_schedule(0.1),
        "cosine": gradtx.cosine_decay_schedule(0.1, 10, 0.1, 2.0),
        "cosine_onecycle": gradtx.cosine_onecycle_schedule(10, 0.1),
        "exponential": gradtx.exponential_decay(0.1, 2, 0.5, 1, True, 0.01),
        "joined": gradtx.join_schedules([ramp, gradtx.constant_schedule(0.2)], [7]),
        "linear_onecycle": gradtx.linear_onecycle_schedule(10, 0.1),
        "noam": gradtx.noam_schedule(16, 6),
        "piecewise": gradtx.piecewise_constant_schedule(0.1, {3: 0.5, 7: 0.1}),
        "interpolated": gradtx.piecewise_interpolate_schedule("cosine", 0.1, {3: 0.5, 8: 4.0}),
        "polynomial": gradtx.polynomial_schedule(0.1, 0.01, 2.0, 10, 1),
        "sgdr": gradtx.sgdr_schedule([cycle, cycle]),
        "warmup_constant": gradtx.warmup_constant_schedule(0.0, 0.1, 7),
        "warmup_cosine": gradtx.warmup_cosine_decay_schedule(0.0, 0.1, 2, 10),
        "warmup_exponential": gradtx.warmup_exponential_decay_schedule(0.0, 0.1, 2, 3, 0.5),
        "warmup_stable": gradtx.warmup_stable_decay_schedule(0.0, 0.1, 2, 4, 4),
        "arithmetic": 0.5 * ramp + ramp * ramp,
    }


def runs():
    rate = schedules()["arithmetic"]
    adam, sgd = gradtx.adam(0.1), gradtx.sgd(0.1)
    small = weights(w=(3, 8), b=(8,), c=(8,), gain=())
    int8 = chain(gradtx.compress_state("int8"), adam)
    matrices = {"w": gradtx.MuonDimensionNumbers(1, 0), "b": None}
    return {
        "optimizers": side_by_side(
            adabelief=gradtx.adabelief(rate, nesterov=True),
            adadelta=gradtx.adadelta(1.0, weight_decay=0.1),
            adafactor=gradtx.adafactor(0.1, 4, momentum=0.9),
            adagrad=gradtx.adagrad(0.1),
            adam=gradtx.adam(0.1, mu_dtype=jnp.bfloat16, weight_decay=0.1, decay_mode="cautious"),
            adamaxw=gradtx.adamaxw(0.1),
            adan=gradtx.adan(0.1, weight_decay=0.1),
            ademamix=gradtx.ademamix(0.1, alpha=rate),
            amsgrad=gradtx.amsgrad(0.1),
            fromage=gradtx.fromage(0.1),
            lamb=gradtx.lamb(0.1, weight_decay=0.1),
            lars=gradtx.lars(1.0, 0.1),
            lion=gradtx.lion(0.1),
            nadamw=gradtx.nadamw(0.1, momentum_decay=0.004, decay_mode="proximal"),
            noisy_sgd=gradtx.noisy_sgd(0.1, key=3),
            novograd=gradtx.novograd(0.1, weight_decay=0.1),
            polyak_sgd=gradtx.polyak_sgd(),
            prodigy=gradtx.prodigy(estim_lr0=0.01, weight_decay=0.1),
            radam=gradtx.radam(0.1),
            rmsprop=gradtx.rmsprop(0.1, centered=True, momentum=0.9),
            rprop=gradtx.rprop(0.1),
            schedule_free=gradtx.schedule_free_adamw(0.1, 2, weight_decay=0.1),
            sgd=gradtx.sgd(0.1, 0.9, True, weight_decay=0.1, decay_mode="l2"),
            signum=gradtx.signum(0.1),
            sm3=gradtx.sm3(0.1),
            yogi=gradtx.yogi(0.1),
        ),
        "transforms": side_by_side(
            after=chain(sgd, gradtx.average_params(0.9, 4), gradtx.keep_params_nonnegative()),
            blocks=chain(gradtx.clip_by_block_rms(0.5), gradtx.scale_by_param_block_norm(), sgd),
            clips=chain(gradtx.zero_nans(), gradtx.clip(0.5), gradtx.clip_by_norm(1.0, ord=3), sgd),
            ema=chain(gradtx.ema(0.9), gradtx.scale_by_schedule(rate), gradtx.scale(-1.0)),
            injected=gradtx.inject_hyperparams(gradtx.adamw, "eps")(rate, b1=0.8),
            named=gradtx.named_chain(("limit", gradtx.clip(1.0)), ("main", adam)),
            plateau=chain(sgd, gradtx.reduce_on_plateau(0.5, patience=2)),
            units=chain(gradtx.centralize(), gradtx.adaptive_grad_clip(0.1), sgd),
            windows=gradtx.MultiSteps(sgd, 2, use_grad_mean=False),
            zero=gradtx.set_to_zero(),
        ),
        "users_code": side_by_side(
            rule=chain(Normalized(0.8), gradtx.scale_by_learning_rate(0.1)),
            pair=chain(gradtx.GradientTransformation(start_sum, update_sum), sgd),
            functions=chain(
                gradtx.stateless(halve),
                gradtx.stateless_with_tree_map(add_param),
                sgd,
                gradtx.constrain(squash),
            ),
        ),
        "guards_and_masks": Run(
            chain(
                gradtx.static_loss_scale(4.0),
                gradtx.skip_spikes(1.05, warmup_steps=1, patience=1),
                gradtx.freeze(select("gain")),
                gradtx.packed(),
                gradtx.masked(gradtx.trace(0.5), select("w") | (select("b", "c") & ~select("w"))),
                gradtx.apply_if_finite(gradtx.adamw(0.1, mask=select(min_ndim=2)), 2),
            ),
            small,
        ),
        "mixed_precision": Run(
            chain(
                gradtx.dynamic_loss_scale(4.0, growth_interval=2),
                gradtx.accumulate(3),
                gradtx.master_weights(),
                gradtx.clip_by_global_norm(1.0),
                gradtx.compress_state("bfloat16"),
                gradtx.adamw(rate),
            ),
            mixed_weights(),
            weighted=True,
        ),
        "stochastic_int8": Run(chain(gradtx.stochastic_rounding(1), int8), mixed_weights()),
        "zero": Run(
            chain(
                gradtx.accumulate(2),
                gradtx.data_parallel("i", shard_state=True),
                gradtx.packed(),
                gradtx.skip_nonfinite(),
                adam,
            ),
            small,
            replicas=3,
        ),
        "rows": Run(
            chain(gradtx.lazy_rows(), gradtx.adamw(0.1)), weights(table=(6, 4)), sparse=True
        ),
        "linen": Run(adam, linen_weights()),
        "nnx": Run(adam, nnx_weights(annotated=True)),
        "nnx_plain_int8": Run(int8, nnx_weights(annotated=False)),
        # The layout of these has changed since 0.1.0.
        "linen_int8": Run(int8, linen_weights()),
        "nnx_int8": Run(int8, nnx_weights(annotated=True)),
        "accumulated_loss": Run(chain(gradtx.accumulate(2), gradtx.polyak_sgd()), weights(w=(8,))),
        # The results of these have been corrected since 0.1.0.
        "master_24": Run(chain(gradtx.master_weights(24), adam), mixed_weights()),
        "muon": Run(
            gradtx.muon(0.1, weight_decay=0.1, muon_weight_dimension_numbers=matrices),
            weights(w=(4, 6), b=(6,)),
        ),
        "soap": Run(gradtx.soap(0.1, precondition_frequency=2), weights(w=(4, 4), b=(4,))),
        "negative_losses": Run(
            chain(sgd, gradtx.reduce_on_plateau(0.5, patience=2)),
            weights(w=(8,)),
            losses=(-42.0,) * 9,
        ),
    }


def other_values():
    """What is pickled but not trained with, such as the constructors that the runs leave out."""
    plain = """centralize identity scale_by_adadelta scale_by_adam scale_by_adamax scale_by_adan
        scale_by_ademamix scale_by_amsgrad scale_by_belief scale_by_factored_rms scale_by_lion
        scale_by_muon scale_by_novograd scale_by_param_block_rms scale_by_polyak scale_by_radam
        scale_by_rms scale_by_rss scale_by_sign scale_by_sm3 scale_by_soap scale_by_stddev
        scale_by_trust_ratio scale_by_yogi add_decayed_weights"""
    with_rate = "adamax muon nadam scale_by_rprop schedule_free_sgd sign_sgd"
    values = {name: getattr(gradtx, name)() for name in plain.split()}
    values |= {f"{name}(0.1)": getattr(gradtx, name)(0.1) for name in with_rate.split()}
    return values | {
        "add_noise": gradtx.add_noise(0.1, 0.5, 3),
        "multi_transform": gradtx.multi_transform({0: gradtx.sgd(0.1)}, {"w": 0}),
        "schedule_free_of_sgd": gradtx.schedule_free(gradtx.sgd(0.1), 0.1),
        "selector": ~select("*/bias") & (select(min_ndim=2) | select("gain")),
        "dimension_numbers": gradtx.MuonDimensionNumbers((0, 1), 2),
        "own_rule": Normalized(0.5),
        "own_pair": gradtx.GradientTransformation(start_sum, update_sum),
        "slot": gradtx.Slot(1.0, nonnegative=True, dtype=jnp.bfloat16),
    }


def rows():
    return gradtx.Rows(np.array([1, 1, 3]), np.array([1.0, 2.0, 4.0], np.float32))


def init(run):
    if not run.replicas:
        return jax.jit(run.tx.init)(run.params)
    mapped = jax.vmap(lambda _: run.tx.init(run.params), axis_name="i")
    return jax.jit(mapped)(np.arange(run.replicas))


def train(run, params, state, steps):
    """Takes the steps with these numbers, each of which has its own gradient and loss."""
    step = _compiled_step(run.tx, run.replicas)
    for t in steps:
        extra = {"value": run.losses[t]} | ({"weight": 1.0 + t % 2} if run.weighted else {})
        params, state = step(_gradient(run, t), state, params, extra)
    return params, state


@functools.cache
def _compiled_step(tx, replicas):
    def step(grads, state, params, extra):
        return tx.step(grads, state, params, **extra)

    def mapped_step(*args):
        params, state = jax.vmap(step, (0, 0, None, None), axis_name="i")(*args)
        return jax.tree.map(lambda x: x[0], params), state

    return jax.jit(mapped_step if replicas else step)


def _gradient(run, t):
    rng, lead = np.random.RandomState(1 + t), (run.replicas,) if run.replicas else ()
    if run.sparse:
        return {"table": gradtx.Rows(jnp.asarray(rng.randint(6, size=3)), draw(rng, (3, 4)))}
    return jax.tree.map(lambda x: draw(rng, lead + x.shape, x.dtype), run.params)


def arrays_by_path(tree):
    """A tree's arrays by their paths, to which Flax's boxes add nothing."""

    def is_box(x):
        return isinstance(x, nn.Partitioned | nnx.Variable)

    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): np.asarray(jax.tree.leaves(x)[0])
        for path, x in jax.tree.leaves_with_path(tree, is_leaf=is_box)
    }


def for_flax(state):
    """`flax.serialization` does not know NNX's containers, so its users store plain dicts."""

    def is_nnx(x):
        return isinstance(x, nnx.State)

    def is_variable(x):
        return isinstance(x, nnx.Variable)

    def unboxed(x):
        return x[...] if is_variable(x) else x

    def plain(x):
        # `to_pure_dict` leaves the variables inside a tuple, such as a slot's codes and exponents.
        return jax.tree.map(unboxed, nnx.to_pure_dict(x), is_leaf=is_variable) if is_nnx(x) else x

    return jax.tree.map(plain, state, is_leaf=is_nnx)
