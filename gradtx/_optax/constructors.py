"""Optax's optimizers and single transforms, built by our constructors of the same names."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import optax

from gradtx._chain.chain import Chain
from gradtx._chain.stage import Stage
from gradtx._chain.transform import Transform
from gradtx._optax.adapter import Part, drop_in, left_to_optax
from gradtx._optax.shapes import ByClass
from gradtx._optax.stand_ins import Constructor
from gradtx._optimizers.matrices import TWO_AXES
from gradtx._spec.values import CONSTRUCTORS
from gradtx._transforms.decay import AddDecay, DecoupledDecay
from gradtx._transforms.scaling import LearningRate

# `add_noise` and `noisy_sgd` are left to Optax, since ours draw other noise.
_MAIN = """
    adabelief adadelta adafactor adagrad adam adamax adamaxw adamw adan amsgrad fromage lamb lars
    lion nadam nadamw novograd polyak_sgd radam rmsprop rprop sgd sign_sgd signum sm3 yogi
    scale_by_adadelta scale_by_adam scale_by_adamax scale_by_adan scale_by_amsgrad scale_by_belief
    scale_by_factored_rms scale_by_lion scale_by_novograd scale_by_polyak scale_by_radam
    scale_by_rms scale_by_rprop scale_by_rss scale_by_sign scale_by_sm3 scale_by_stddev
    scale_by_yogi adaptive_grad_clip add_decayed_weights centralize clip clip_by_block_rms
    clip_by_global_norm ema identity keep_params_nonnegative scale scale_by_learning_rate
    scale_by_param_block_norm scale_by_param_block_rms scale_by_schedule scale_by_trust_ratio
    set_to_zero trace zero_nans
"""
_CONTRIB = """
    ademamix muon prodigy reduce_on_plateau scale_by_ademamix scale_by_muon schedule_free_adamw
    schedule_free_sgd
"""
# Even for float32 leaves, these differ from Optax's in some edge case.
_DIFFERENT = {
    *("adafactor", "scale_by_factored_rms", "radam", "scale_by_radam", "scale_by_stddev"),
    *("muon", "scale_by_muon", "prodigy", "reduce_on_plateau"),
    *("schedule_free_adamw", "schedule_free_sgd"),
}


def constructors(without: Collection[str]) -> dict[Any, Any]:
    """For each of Optax's functions, the one that takes its place."""
    found = {}
    for module, names in (optax, _MAIN), (optax.contrib, _CONTRIB):
        for name in names.split():
            if name not in without:
                found[getattr(module, name)] = on_engine(getattr(module, name), name)
    return found


def on_engine(theirs: Callable[..., Any], name: str) -> Callable[..., Any]:
    names = inspect.signature(theirs).parameters

    @functools.cache
    def other_defaults() -> dict[str, Any]:
        """Those of Optax's that ours lacks. Each argument takes time to check."""
        ours = inspect.signature(CONSTRUCTORS[name]).parameters
        defaults = {k: x.default for k, x in names.items() if x.default is not x.empty}
        return {k: x for k, x in defaults.items() if k not in ours or x != ours[k].default}

    def construct(*args: Any, **kwargs: Any) -> Any:
        original = theirs(*args, **kwargs)
        given = dict(zip(names, args, strict=False), **kwargs)  # Optax has accepted them.
        arguments = other_defaults() | given
        if name == "muon" and arguments.get("muon_weight_dimension_numbers") is None:
            arguments["muon_mask"] = TWO_AXES  # Optax's choice, which ours must be asked for.
        try:
            tx: Any = CONSTRUCTORS[name](**arguments)
            if sum(map(callable, arguments.values())) > 1:
                tx = _with_two_counts(tx)
        except (TypeError, ValueError) as error:  # Optax accepts more, such as a negative rate.
            return left_to_optax(original, name, str(error))
        twin = None if _may_differ(name, arguments) else optax.with_extra_args_support(original)
        return drop_in(Part(tx, ByClass(tx), original.init, original, twin=twin), name)

    return Constructor(theirs, construct, name)


def _may_differ(name: str, arguments: dict[str, Any]) -> bool:
    """Optax's bias correction loses a digit for each further nine in a decay rate."""
    numbers = [x for x in arguments.values() if isinstance(x, float | np.floating)]
    return (
        name in _DIFFERENT
        or bool(arguments.get("centered"))
        or any(0.9991 < x < 1 for x in numbers)
    )


def _with_two_counts(tx: Any) -> Transform:
    """Optax counts a schedule of the decay apart from the rate's, so each needs its own stage."""
    links = list(tx._links())
    for i, link in enumerate(links):
        decay = link.stage
        if _has_both_schedules(decay) and isinstance(links[i - 1].stage, LearningRate):
            before_rate = link._replace(stage=AddDecay(decay.weight_decay, decay.mask))
            links[i - 1], links[i] = before_rate, links[i - 1]
            tx = Chain(tuple(links))
    if any(_has_both_schedules(node.stage) for node in tx._program.everything()):
        raise ValueError("one stage has two of Optax's counts.")
    return tx


def _has_both_schedules(stage: Stage) -> bool:
    return isinstance(stage, DecoupledDecay) and len(stage._schedules()) > 1
