"""Draws docs/images/schedules.png. Run it as `python docs/plot_schedules.py`."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from gradtx import schedules as s

CYCLES = [
    {"init_value": 0, "peak_value": peak, "warmup_steps": 20, "decay_steps": steps}
    for peak, steps in [(1, 200), (0.7, 300), (0.5, 500)]
]
SCALES = {300: 0.5, 700: 0.2}
RAMP = s.warmup_constant_schedule(0, 1, 200)
PANELS = [
    s.constant_schedule(0.6),
    s.linear_schedule(1, 0.1, 700, transition_begin=100),
    s.polynomial_schedule(1, 0.1, 3, 900),
    s.exponential_decay(1, 200, 0.5, staircase=True),
    s.cosine_decay_schedule(1, 900, alpha=0.1),
    s.piecewise_constant_schedule(1, SCALES),
    s.piecewise_interpolate_schedule("cosine", 1, SCALES),
    s.linear_onecycle_schedule(1000, 1, div_factor=5),
    s.cosine_onecycle_schedule(1000, 1),
    RAMP,
    s.warmup_cosine_decay_schedule(0, 1, 100, 1000),
    s.warmup_exponential_decay_schedule(0, 1, 100, 200, 0.5),
    s.warmup_stable_decay_schedule(0, 1, 100, 650, 250),
    s.noam_schedule(100, 100, factor=100),
    s.sgdr_schedule(CYCLES),
    s.join_schedules([RAMP, 0.5, s.linear_schedule(0.8, 0, 300)], [400, 700]),
]
TITLED = [(schedule.call.name, schedule) for schedule in PANELS] + [
    ("warmup * staircase", RAMP * PANELS[3]),
    ("0.3 + 0.7 * sgdr", 0.3 + 0.7 * s.sgdr_schedule(CYCLES)),
]


def main():
    counts = np.arange(1001)
    figure, axes = plt.subplots(6, 3, figsize=(9, 8), sharex=True, sharey=True, layout="tight")
    for axis, (title, schedule) in zip(axes.flat, TITLED, strict=True):
        axis.plot(counts, schedule(counts), linewidth=1.8)
        axis.set_title(title, fontsize=9.5, family="monospace", loc="left")
        axis.spines[["top", "right"]].set_visible(False)
        axis.grid(alpha=0.25)
    for axis in axes[-1]:
        axis.set_xlabel("step")
    figure.savefig(Path(__file__).parent / "images" / "schedules.png", dpi=100)


if __name__ == "__main__":
    main()
