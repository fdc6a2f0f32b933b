"""The runs that are recorded from release 0.3.0: its new stages, and those that it changed."""

import gradtx
from gradtx import chain, select
from tests.releases import chains
from tests.releases.chains import Run, mixed_weights, weights

CHANGED = ["linen_int8", "nnx_int8", "master_24", "zero"]


def runs():
    adam, earlier = gradtx.adam(0.1), chains.runs()
    stacked = weights(w=(3, 4, 6), b=(3, 6), gain=())
    # Equal chains share a compiled step, and the earlier ones are compiled with their own noise.
    changed = {
        f"{name}_0_3": earlier[name]._replace(tx=chain(earlier[name].tx, gradtx.scale(0.5)))
        for name in CHANGED
    }
    return changed | {
        "default_rounding": Run(adam, mixed_weights()),
        "int4": Run(chain(gradtx.compress_state("int4"), adam), mixed_weights()),
        "narrow_sums": Run(
            chain(
                gradtx.accumulate(2, dtype="int8"),
                adam,
                gradtx.average_params(0.5, dtype="bfloat16"),
            ),
            mixed_weights(),
        ),
        "layers": Run(
            chain(
                gradtx.per_layer(select("w", "b")),
                gradtx.round_to_nearest(),
                gradtx.clip_by_running_norm(warmup=2),
                gradtx.adafactor(0.1, min_dim_size_to_factor=2),
            ),
            stacked,
        ),
        "wider_slots": Run(
            chain(gradtx.compress_state("int8"), gradtx.amsgrad(0.1)), weights(w=(4, 6), b=(6,))
        ),
    }


def other_values():
    return {}


def schedules():
    return {}
