"""Optimizers for JAX with Optax's names: right in half precision, fast and lean."""

from optax import (
    ArrayTree,
    EmptyState,
    MaskOrFn,
    OptState,
    Params,
    ScalarOrSchedule,
    Schedule,
    TransformInitFn,
    TransformUpdateExtraArgsFn,
    TransformUpdateFn,
    Updates,
)

from gradtx import _legacy, schedules
from gradtx._autodiff.row_grad import value_and_row_grad
from gradtx._autodiff.value_and_step import value_and_step
from gradtx._chain.applying import apply_updates
from gradtx._chain.chain import chain, identity, named_chain
from gradtx._chain.foreign import GradientTransformation, GradientTransformationExtraArgs
from gradtx._chain.rule import Rule
from gradtx._chain.transform import Transform
from gradtx._checkpoint.checkpoints import load_state, save_state
from gradtx._checkpoint.exchange import export_state, import_state
from gradtx._checkpoint.migrate import migrate_state
from gradtx._checkpoint.report import MigrationReport
from gradtx._checkpoint.upgrade import upgrade_state
from gradtx._config.reader import from_config
from gradtx._config.writer import to_config
from gradtx._convert.optax_states import from_optax
from gradtx._convert.torch_states import from_torch
from gradtx._inspect.evaluation import schedule_free_eval_params
from gradtx._inspect.leaves import leaf_metrics, worst_leaves
from gradtx._inspect.metrics import metrics, scale_loss, set_hyperparams
from gradtx._inspect.shardings import state_shardings
from gradtx._inspect.summary import summary
from gradtx._inspect.weights import averaged_params, master_params, with_master_params
from gradtx._optimizers.adabelief import adabelief, scale_by_belief
from gradtx._optimizers.adadelta import adadelta, scale_by_adadelta
from gradtx._optimizers.adafactor import adafactor, scale_by_factored_rms
from gradtx._optimizers.adagrad import adagrad, scale_by_rss
from gradtx._optimizers.adam import adam, adamw, nadam, nadamw, scale_by_adam
from gradtx._optimizers.adamax import adamax, adamaxw, scale_by_adamax
from gradtx._optimizers.adan import adan, scale_by_adan
from gradtx._optimizers.ademamix import ademamix, scale_by_ademamix
from gradtx._optimizers.amsgrad import amsgrad, scale_by_amsgrad
from gradtx._optimizers.hyperball import hyperball
from gradtx._optimizers.layerwise import fromage, lamb, lars
from gradtx._optimizers.matrices import MuonDimensionNumbers, matrix
from gradtx._optimizers.muon import muon, scale_by_muon
from gradtx._optimizers.noisy_sgd import noisy_sgd
from gradtx._optimizers.normuon import normuon
from gradtx._optimizers.novograd import novograd, scale_by_novograd
from gradtx._optimizers.polyak import polyak_sgd, scale_by_polyak
from gradtx._optimizers.prodigy import prodigy
from gradtx._optimizers.radam import radam, scale_by_radam
from gradtx._optimizers.rmsprop import rmsprop, scale_by_rms, scale_by_stddev
from gradtx._optimizers.rprop import rprop, scale_by_rprop
from gradtx._optimizers.schedule_free import schedule_free, schedule_free_adamw, schedule_free_sgd
from gradtx._optimizers.sgd import sgd
from gradtx._optimizers.sign import lion, scale_by_lion, scale_by_sign, sign_sgd, signum
from gradtx._optimizers.sm3 import scale_by_sm3, sm3
from gradtx._optimizers.soap import scale_by_soap, soap
from gradtx._optimizers.transformers import transformer_matrices
from gradtx._optimizers.yogi import scale_by_yogi, yogi
from gradtx._schedules.constructors import (
    constant_schedule,
    cosine_decay_schedule,
    cosine_onecycle_schedule,
    exponential_decay,
    join_schedules,
    linear_onecycle_schedule,
    linear_schedule,
    noam_schedule,
    piecewise_constant_schedule,
    piecewise_interpolate_schedule,
    polynomial_schedule,
    sgdr_schedule,
    warmup_constant_schedule,
    warmup_cosine_decay_schedule,
    warmup_exponential_decay_schedule,
    warmup_stable_decay_schedule,
)
from gradtx._spec.rows import Rows
from gradtx._spec.selectors import select
from gradtx._storage.slots import Slot
from gradtx._transforms.averaging import average_params
from gradtx._transforms.blockwise import (
    clip_by_block_rms,
    scale_by_param_block_norm,
    scale_by_param_block_rms,
    scale_by_trust_ratio,
)
from gradtx._transforms.by_path import scale_by_path
from gradtx._transforms.clipping import clip, clip_by_global_norm, clip_by_norm, global_norm
from gradtx._transforms.constraints import constrain, keep_params_nonnegative
from gradtx._transforms.decay import add_decayed_weights
from gradtx._transforms.functions import (
    incremental_update,
    periodic_update,
    stateless,
    stateless_with_tree_map,
)
from gradtx._transforms.groups import multi_transform, partition, set_to_zero
from gradtx._transforms.momentum import ema, trace
from gradtx._transforms.nans import zero_nans
from gradtx._transforms.noise import add_noise
from gradtx._transforms.plateau import reduce_on_plateau
from gradtx._transforms.running_norm import clip_by_running_norm
from gradtx._transforms.scaling import scale, scale_by_learning_rate, scale_by_schedule
from gradtx._transforms.sharing import shard_matrices
from gradtx._transforms.unitwise import adaptive_grad_clip, centralize
from gradtx._wrappers import conflicts as _conflicts
from gradtx._wrappers.accumulation import MultiSteps, accumulate
from gradtx._wrappers.compression import compress_state
from gradtx._wrappers.counting import count_per_leaf
from gradtx._wrappers.data_parallel import data_parallel
from gradtx._wrappers.fusion import fused
from gradtx._wrappers.guards import apply_if_finite, skip_nonfinite, skip_spikes
from gradtx._wrappers.injection import inject_hyperparams
from gradtx._wrappers.layering import per_layer
from gradtx._wrappers.lazy_rows import lazy_rows
from gradtx._wrappers.loss_scaling import dynamic_loss_scale, static_loss_scale
from gradtx._wrappers.masking import freeze, masked
from gradtx._wrappers.offloading import offload_state
from gradtx._wrappers.packing import packed
from gradtx._wrappers.precision import master_weights, round_to_nearest, stochastic_rounding
from gradtx._wrappers.tracking import track_norms

_conflicts.register()
_legacy.register_old_names()

__version__ = "0.3.0"

__all__ = [
    "ArrayTree",
    "EmptyState",
    "GradientTransformation",
    "GradientTransformationExtraArgs",
    "MaskOrFn",
    "MigrationReport",
    "MultiSteps",
    "MuonDimensionNumbers",
    "OptState",
    "Params",
    "Rows",
    "Rule",
    "ScalarOrSchedule",
    "Schedule",
    "Slot",
    "Transform",
    "TransformInitFn",
    "TransformUpdateExtraArgsFn",
    "TransformUpdateFn",
    "Updates",
    "accumulate",
    "adabelief",
    "adadelta",
    "adafactor",
    "adagrad",
    "adam",
    "adamax",
    "adamaxw",
    "adamw",
    "adan",
    "adaptive_grad_clip",
    "add_decayed_weights",
    "add_noise",
    "ademamix",
    "amsgrad",
    "apply_if_finite",
    "apply_updates",
    "average_params",
    "averaged_params",
    "centralize",
    "chain",
    "clip",
    "clip_by_block_rms",
    "clip_by_global_norm",
    "clip_by_norm",
    "clip_by_running_norm",
    "compress_state",
    "constant_schedule",
    "constrain",
    "cosine_decay_schedule",
    "cosine_onecycle_schedule",
    "count_per_leaf",
    "data_parallel",
    "dynamic_loss_scale",
    "ema",
    "exponential_decay",
    "export_state",
    "freeze",
    "from_config",
    "from_optax",
    "from_torch",
    "fromage",
    "fused",
    "global_norm",
    "hyperball",
    "identity",
    "import_state",
    "incremental_update",
    "inject_hyperparams",
    "join_schedules",
    "keep_params_nonnegative",
    "lamb",
    "lars",
    "lazy_rows",
    "leaf_metrics",
    "linear_onecycle_schedule",
    "linear_schedule",
    "lion",
    "load_state",
    "masked",
    "master_params",
    "master_weights",
    "matrix",
    "metrics",
    "migrate_state",
    "multi_transform",
    "muon",
    "nadam",
    "nadamw",
    "named_chain",
    "noam_schedule",
    "noisy_sgd",
    "normuon",
    "novograd",
    "offload_state",
    "packed",
    "partition",
    "per_layer",
    "periodic_update",
    "piecewise_constant_schedule",
    "piecewise_interpolate_schedule",
    "polyak_sgd",
    "polynomial_schedule",
    "prodigy",
    "radam",
    "reduce_on_plateau",
    "rmsprop",
    "round_to_nearest",
    "rprop",
    "save_state",
    "scale",
    "scale_by_adadelta",
    "scale_by_adam",
    "scale_by_adamax",
    "scale_by_adan",
    "scale_by_ademamix",
    "scale_by_amsgrad",
    "scale_by_belief",
    "scale_by_factored_rms",
    "scale_by_learning_rate",
    "scale_by_lion",
    "scale_by_muon",
    "scale_by_novograd",
    "scale_by_param_block_norm",
    "scale_by_param_block_rms",
    "scale_by_path",
    "scale_by_polyak",
    "scale_by_radam",
    "scale_by_rms",
    "scale_by_rprop",
    "scale_by_rss",
    "scale_by_schedule",
    "scale_by_sign",
    "scale_by_sm3",
    "scale_by_soap",
    "scale_by_stddev",
    "scale_by_trust_ratio",
    "scale_by_yogi",
    "scale_loss",
    "schedule_free",
    "schedule_free_adamw",
    "schedule_free_eval_params",
    "schedule_free_sgd",
    "schedules",
    "select",
    "set_hyperparams",
    "set_to_zero",
    "sgd",
    "sgdr_schedule",
    "shard_matrices",
    "sign_sgd",
    "signum",
    "skip_nonfinite",
    "skip_spikes",
    "sm3",
    "soap",
    "state_shardings",
    "stateless",
    "stateless_with_tree_map",
    "static_loss_scale",
    "stochastic_rounding",
    "summary",
    "to_config",
    "trace",
    "track_norms",
    "transformer_matrices",
    "upgrade_state",
    "value_and_row_grad",
    "value_and_step",
    "warmup_constant_schedule",
    "warmup_cosine_decay_schedule",
    "warmup_exponential_decay_schedule",
    "warmup_stable_decay_schedule",
    "with_master_params",
    "worst_leaves",
    "yogi",
    "zero_nans",
]
