"""Every stage, in a chain that can train. One line here puts a new one through all the suites."""

import jax.numpy as jnp
import optax

import gradtx
from gradtx import chain, select

RATE = gradtx.warmup_cosine_decay_schedule(1e-3, 1e-2, 2, 10)
ADAM, SGD = gradtx.adam(1e-2), gradtx.sgd(1e-2)
BLOCKS = gradtx.transformer_matrices({select(min_ndim=2): gradtx.matrix(blocks=2)})


def squash(w):
    return jnp.tanh(w)


OPTIMIZERS = {
    "sgd": gradtx.sgd(RATE, 0.9, nesterov=True, dampening=0.1, weight_decay=0.1, decay_mode="l2"),
    "adam": gradtx.adam(1e-2, mu_dtype=jnp.bfloat16, weight_decay=0.1, decay_mode="cautious"),
    "adamw": gradtx.adamw(RATE, weight_decay=0.1, mask=select(min_ndim=2), eps_hat=True),
    "nadamw": gradtx.nadamw(1e-2, momentum_decay=0.004, decay_mode="proximal"),
    "amsgrad": gradtx.amsgrad(1e-2, max_raw=True),
    "adagrad": gradtx.adagrad(1e-2, 0.0, eps_in_sqrt=False),
    "rmsprop": gradtx.rmsprop(1e-2, centered=True, momentum=0.9),
    "adan": gradtx.adan(1e-2, weight_decay=0.1),
    "adabelief": gradtx.adabelief(RATE, nesterov=True),
    "adadelta": gradtx.adadelta(1.0, weight_decay=0.1),
    "adafactor": gradtx.adafactor(RATE, 4, momentum=0.9, dtype_momentum=None),
    "adamaxw": gradtx.adamaxw(1e-2),
    "ademamix": gradtx.ademamix(1e-2, alpha=RATE),
    "fromage": gradtx.fromage(RATE),
    "lamb": gradtx.lamb(1e-2, weight_decay=0.1),
    "lars": gradtx.lars(1.0, 0.1, trust_ratio_mask=select("dense/*")),
    "lion": gradtx.lion(1e-2),
    "muon": gradtx.muon(RATE, weight_decay=0.1),
    "normuon": gradtx.normuon(RATE, weight_decay=0.1),
    "noisy_sgd": gradtx.noisy_sgd(1e-2, key=3),
    "novograd": gradtx.novograd(1e-2, weight_decay=0.1),
    "polyak_sgd": gradtx.polyak_sgd(weight_decay=0.1),
    "prodigy": gradtx.prodigy(estim_lr0=1e-2, weight_decay=0.1),
    "radam": gradtx.radam(1e-2),
    "rprop": gradtx.rprop(1e-2),
    "schedule_free": gradtx.schedule_free_adamw(1e-2, weight_decay=0.1),
    "signum": gradtx.signum(1e-2),
    "sm3": gradtx.sm3(1e-2),
    "soap": gradtx.soap(1e-2, precondition_frequency=2, max_precond_dim=8),
    "hyperball": gradtx.partition(
        {
            "hidden": chain(
                gradtx.scale_by_soap(
                    precondition_frequency=2, max_precond_dim=8, kl=True, matrices=BLOCKS
                ),
                gradtx.hyperball(RATE, matrices=BLOCKS),
            ),
            "rest": SGD,
        },
        {"hidden": select(min_ndim=2)},
        default="rest",
    ),
    "yogi": gradtx.yogi(1e-2),
}
TRANSFORMS = {
    "unitwise": chain(gradtx.centralize(), gradtx.adaptive_grad_clip(0.1), SGD),
    "blockwise": chain(gradtx.clip_by_block_rms(0.5), gradtx.scale_by_param_block_norm(), SGD),
    "zero_nans": chain(gradtx.zero_nans(), SGD),
    "stateless": chain(gradtx.stateless_with_tree_map(lambda g, w: g + w), SGD),
    "identity": chain(gradtx.identity(), gradtx.scale_by_schedule(RATE), gradtx.scale(-1.0)),
    "clip": chain(gradtx.clip(0.5), gradtx.clip_by_norm(1.0, ord=3), SGD),
    "clip_by_running_norm": chain(gradtx.clip_by_running_norm(warmup=2), SGD),
    "clip_by_global_norm": chain(gradtx.clip_by_global_norm(1.0), SGD),
    "add_decayed_weights": chain(gradtx.ema(0.9), gradtx.add_decayed_weights(RATE), SGD),
    "partition": gradtx.partition(
        {"matrices": ADAM, "gain": gradtx.set_to_zero(), "rest": SGD},
        {"matrices": select(min_ndim=2), "gain": select("gain")},
        default="rest",
    ),
    "average_params": chain(SGD, gradtx.average_params(0.9, overwrite_every=2)),
    "average_bfloat16": chain(SGD, gradtx.average_params(0.9, dtype="bfloat16")),
    "constrain": chain(SGD, gradtx.constrain(squash), gradtx.keep_params_nonnegative()),
    "reduce_on_plateau": chain(SGD, gradtx.reduce_on_plateau(patience=1)),
    "scale_by_path": chain(ADAM, gradtx.scale_by_path({"dense/w": [[0.5]], select("g*"): RATE})),
    "foreign": chain(optax.scale_by_adam(eps_root=1e-8), SGD),
}
WRAPPERS = {
    "dynamic_loss_scale": chain(gradtx.dynamic_loss_scale(4.0, growth_interval=2), ADAM),
    "static_loss_scale": chain(gradtx.static_loss_scale(4.0), SGD),
    "apply_if_finite": gradtx.apply_if_finite(chain(gradtx.skip_nonfinite(), ADAM), 2),
    "skip_spikes": chain(gradtx.skip_spikes(1.01, warmup_steps=1, patience=1), ADAM),
    "freeze": chain(
        gradtx.freeze(select("gain")), gradtx.masked(gradtx.scale_by_adam(), select("dense/w")), SGD
    ),
    "inject_hyperparams": gradtx.inject_hyperparams(gradtx.adamw)(RATE),
    "accumulate": chain(gradtx.accumulate(3), ADAM),
    "accumulate_int8": chain(gradtx.accumulate(3, "int8"), gradtx.clip_by_global_norm(1.0), ADAM),
    "MultiSteps": gradtx.MultiSteps(SGD, 2, use_grad_mean=False),
    "master_weights": chain(gradtx.master_weights(), ADAM),
    "master_weights_24": chain(gradtx.master_weights(24), ADAM),
    "stochastic_rounding": chain(gradtx.stochastic_rounding(), ADAM),
    "round_to_nearest": chain(gradtx.round_to_nearest(), ADAM),
    "compress_bfloat16": chain(gradtx.compress_state("bfloat16"), ADAM),
    "compress_int8": chain(gradtx.compress_state("int8"), ADAM),
    "compress_int4": chain(gradtx.compress_state("int4"), ADAM),
    "lazy_rows": chain(gradtx.lazy_rows(decay="all"), gradtx.nadamw(1e-2)),
    "count_per_leaf": chain(gradtx.count_per_leaf(), gradtx.nadam(1e-2, momentum_decay=0.004)),
    "offload_state": chain(gradtx.offload_state(), ADAM),
    "packed": chain(gradtx.packed(), gradtx.clip_by_norm(1.0), ADAM),
    "per_layer": chain(gradtx.per_layer(select("dense/*")), gradtx.novograd(1e-2)),
    "track_norms": chain(gradtx.track_norms(select("dense/w")), ADAM),
    "skip_spikes_by_loss": chain(gradtx.skip_spikes(loss_deviations=4), ADAM),
    "fused": chain(gradtx.fused(), ADAM),
}
CASES = OPTIMIZERS | TRANSFORMS | WRAPPERS

# Two leaves of one shape, so that `packed` has something to pack.
SHAPES = {"dense": {"w": (5, 36), "b": (36,)}, "shift": (36,), "gain": ()}

# Keywords that some stages need, and the others ignore.
EXTRA = {"value": 1.0}
