"""Times a step of Muon against Optax's, after checking that the two agree."""

import optax

import gradtx
from benchmarks import harness, results, workloads


def run(rounds: int = 5, tiny: bool = False) -> None:
    shapes = (workloads.TINY_TREES if tiny else workloads.TREES)["gpt30"]
    params, grads = workloads.random_like(shapes), workloads.gradients(shapes)

    def contender(tx, apply_updates, **options):
        step = harness.through_update(tx, apply_updates)
        return harness.optimizer(step, tx, params, grads, **options)

    contenders = {
        "Optax": contender(optax.contrib.muon(0.02), optax.apply_updates),
        "gradtx": contender(gradtx.muon(0.02), gradtx.apply_updates, peer="Optax"),
    }
    race = harness.race(contenders, rounds)
    rows = [
        [
            name,
            "{median:.3f} ({low:.3f} to {high:.3f})".format(**found["step_seconds"]),
            f"{race['Optax']['step_seconds']['median'] / found['step_seconds']['median']:.2f}x",
            f"{found['compile_seconds']['median']:.1f}",
            f"{found['temp_bytes'] / 1e6:.0f}",
        ]
        for name, found in race.items()
    ]
    header = ["Muon", "Seconds a step (quartiles)", "Speed", "Compile, s", "Temporaries, MB"]
    print(results.markdown(header, rows), results.machine(), sep="\n")
