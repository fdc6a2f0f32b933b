"""The runs that are recorded from release 0.2.0: its new stages, and those that it changed."""

import numpy as np

import gradtx
from gradtx import chain, select
from tests.releases import chains
from tests.releases.chains import Run, mixed_weights, side_by_side, weights

CHANGED = ["linen_int8", "nnx_int8", "accumulated_loss", "master_24", "muon", "soap"]


def runs():
    adam, earlier = gradtx.adam(0.1), chains.runs()
    stacked = weights(w=(3, 4, 6), b=(3, 6), gain=())
    square = weights(w=(4, 4), b=(4,))
    layer = {"mlp": weights(kernel=(4, 6), bias=(6,)), "lm_head": weights(kernel=(6, 8))}
    factors = {"w": np.array([0.25, 0.5, 1.0]), "b": gradtx.linear_schedule(1.0, 0.5, 8)}
    blocks = {"w": gradtx.matrix(blocks=2), "b": None}
    return {f"{name}_0_2": earlier[name] for name in CHANGED} | {
        "fused_int8": Run(
            chain(gradtx.fused(), gradtx.master_weights(), gradtx.compress_state("int8"), adam),
            mixed_weights(),
        ),
        "tracked": Run(
            chain(
                gradtx.track_norms(select("w", "b")),
                gradtx.skip_spikes(warmup_steps=1, loss_deviations=3.0),
                gradtx.count_per_leaf(),
                adam,
                gradtx.scale_by_path(factors),
            ),
            stacked,
        ),
        "offloaded": Run(chain(gradtx.offload_state(), adam), square),
        "matrix_variants": side_by_side(
            normuon=gradtx.normuon(0.1, ns_coeffs="polar_express"),
            hyperball=chain(gradtx.scale_by_adam(), gradtx.hyperball(0.1)),
        ),
        "preset": Run(gradtx.muon(0.1, matrices=gradtx.transformer_matrices()), layer),
        "kl_soap": Run(gradtx.soap(0.1, precondition_frequency=2, kl=True), square),
        "shared_matrices": Run(
            chain(
                gradtx.data_parallel("i", shard_state=True),
                gradtx.shard_matrices("i"),
                gradtx.muon(0.1, matrices=blocks),
            ),
            weights(w=(4, 6), b=(6,)),
            replicas=2,
        ),
    }


def other_values():
    return {}


def schedules():
    return {}
