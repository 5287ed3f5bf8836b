"""The sections of a config, each validated on construction. Field names are config keys."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

from sevjax.bayes.variational import ESTIMATORS
from sevjax.core.heads import LossOptions
from sevjax.core.severity import DEFAULT_MISS_COST
from sevjax.data.options import DataOptions
from sevjax.errors import InputError, validate_choice
from sevjax.files.names import IMAGE, UNITS, normalize_group_columns, parse_named_values
from sevjax.models.architectures import CUSTOM, ModelOptions, describe_module
from sevjax.models.backbones.linear import LINEAR
from sevjax.models.network import HEAD_KERNEL, SCOPES
from sevjax.models.scaling import parse_scaling
from sevjax.policy.guarantees import DEFAULT_CONFIDENCE, RequestedBounds
from sevjax.policy.rules import CRM, RULES

_POST_HOC_METHODS = ("nuts", "svi", "laplace", "temperature")
METHODS = ("deterministic", "mean_field", *_POST_HOC_METHODS, "dropout", "ensemble")

type Range = tuple[Callable[[float], bool], str]
POSITIVE: Range = (lambda value: 0 < value < math.inf, "a number above 0")
NON_NEGATIVE: Range = (lambda value: 0 <= value < math.inf, "0 or more")
FRACTION: Range = (lambda value: 0 < value < 1, "a fraction between 0 and 1")


def _validate_range(section: str, options: Any, valid_range: Range, *keys: str) -> None:
    is_valid, description = valid_range
    for key in keys:
        value = getattr(options, key)
        if not all(map(is_valid, value if isinstance(value, tuple) else (value,))):
            raise InputError(f"{section}{key} is {value!r}; expected {description}.")


@dataclasses.dataclass(frozen=True)
class TrainOptions:
    """The `train` section: how the weights are optimized.

    Attributes:
      epochs: The number of passes over the training split. Raising it extends a finished run.
      batch_size: The global batch size, over all devices.
      accumulate: The number of gradient accumulation steps per update.
      optimizer: "adam", "adagrad" or "sgd" (with momentum 0.9).
      recipe: The source of the settings that are "auto": "tuned" or "plain".
      learning_rate: The peak learning rate.
      head_learning_rate: The head's peak learning rate, or 0 to use `learning_rate`.
      layer_decay: The learning rate factor per twelfth of the layers, from the head backward.
      warm_up: The fraction of the "one_cycle" schedule in which the learning rate rises.
      schedule: "one_cycle" or "constant".
      weight_decay: The decoupled weight decay of the kernels that have no prior.
      clip_norm: The maximum global gradient norm, or 0 for no clipping.
      ema_span: The span of the weights' moving average as a fraction of all steps, or 0 for none.
      stochastic_depth: The drop probability of the last residual branch. Earlier ones have less.
      augmentation: The strength of random rotation, zoom and shift, and of the next three options.
      crop: The maximum fraction of the image's side length that a random crop removes.
      brightness: The maximum random change in brightness, on the [-1, 1] scale.
      contrast: The maximum relative random change in contrast.
      scope: The trainable layers: "all", "last_block" onward, or "head".
      start_from: The directory of a finished run whose weights replace the pretrained ones.
      precision: "float32", "bfloat16", or "auto" for bfloat16 where it is faster.
      checkpoint_minutes: The checkpoint interval, in addition to one checkpoint per epoch.
    """

    epochs: int = 4
    batch_size: int = 32
    accumulate: int = 1
    optimizer: str = "adam"
    learning_rate: float = 5e-4
    schedule: str = "one_cycle"
    weight_decay: float = 0.0
    augmentation: float = 1.0
    scope: str = "all"
    start_from: str = ""
    precision: str = "auto"
    checkpoint_minutes: float = 10.0
    recipe: str = "plain"
    head_learning_rate: float = 0.0
    layer_decay: float = 1.0
    warm_up: float = 0.3
    clip_norm: float = 0.0
    ema_span: float = 0.0
    stochastic_depth: float = 0.0
    crop: float = 0.0
    brightness: float = 0.0
    contrast: float = 0.0

    def __post_init__(self) -> None:
        validate_choice("train.optimizer", self.optimizer, ("adam", "adagrad", "sgd"))
        validate_choice("train.schedule", self.schedule, ("one_cycle", "constant"))
        validate_choice("train.scope", self.scope, SCOPES)
        validate_choice("train.precision", self.precision, ("auto", "float32", "bfloat16"))
        validate = functools.partial(_validate_range, "train.", self)
        validate(POSITIVE, "batch_size", "accumulate", "learning_rate")
        validate(NON_NEGATIVE, "epochs", "head_learning_rate", "clip_norm")
        validate(FRACTION, "warm_up")
        validate((lambda decay: 0 < decay <= 1, "a number above 0, up to 1"), "layer_decay")
        fractions = "ema_span", "stochastic_depth", "crop", "brightness", "contrast"
        validate((lambda value: 0 <= value < 1, "0 or more, below 1"), *fractions)
        validate(NON_NEGATIVE, "weight_decay", "augmentation", "checkpoint_minutes")


@dataclasses.dataclass(frozen=True)
class InferenceOptions:
    """The `inference` section: how the posterior over the weights is approximated.

    Attributes:
      method: One of `METHODS`.
      scope: The stochastic layers under "mean_field" and "dropout".
      samples: The number of weight samples that a prediction averages.
      fit: "two_stage" learns σ after the means; "joint" learns both at once.
      variance_epochs: The number of epochs in the second stage.
      estimator: The gradient estimator of the joint fit, one of `ESTIMATORS`.
      sigma_learning_rate: The joint fit's peak learning rate for log σ.
      beta: The weight of the KL term. 1 gives the ELBO, and lower values temper the posterior.
      head_beta: The KL weight of the head, or 0 to use `beta`.
      rotate: Under "two_stage" and "svi", whether the head's posterior factorizes along the
        principal axes of its features instead of the features themselves.
      prior_scale: The prior's σ relative to the standard deviation of a layer's initial weights.
      head_prior_sigma: The prior's σ for the head, which is initialized to zero.
      prior_sigma: One prior σ for every layer, or 0 to use the previous two options. At 0, "nuts"
        and "svi" use the trained head's root mean square, and "laplace" maximizes the evidence.
      prior_mean: "start" centers the prior on the initial weights, and "zero" on zero.
      initial_sigma: The posterior's initial σ relative to the prior's.
      dropout_rate: The fraction of channels that "dropout" drops.
      members: The number of networks that "ensemble" trains, with consecutive seeds.
      member_runs: Finished runs to use as the ensemble's members instead.
      chains: The number of Markov chains of "nuts".
      chain_draws: The number of draws per chain, after equally many warm-up steps.
      svi_steps: The number of full-batch updates of "svi".
    """

    method: str = "deterministic"
    scope: str = "all"
    samples: int = 50
    fit: str = "two_stage"
    variance_epochs: int = 1
    estimator: str = "weight_sampling"
    sigma_learning_rate: float = 5e-3
    beta: float = 1e-5
    head_beta: float = 0.2
    rotate: bool = True
    prior_scale: float = 0.3
    head_prior_sigma: float = 0.3
    prior_sigma: float = 0.0
    prior_mean: str = "start"
    initial_sigma: float = 0.1
    dropout_rate: float = 0.2
    members: int = 5
    member_runs: tuple[str, ...] = ()
    chains: int = 2
    chain_draws: int = 200
    svi_steps: int = 2000

    def __post_init__(self) -> None:
        validate_choice("inference.method", self.method, METHODS)
        validate_choice("inference.scope", self.scope, SCOPES)
        validate_choice("inference.fit", self.fit, ("two_stage", "joint"))
        validate_choice("inference.estimator", self.estimator, ESTIMATORS)
        validate_choice("inference.prior_mean", self.prior_mean, ("start", "zero"))
        validate = functools.partial(_validate_range, "inference.", self)
        validate(POSITIVE, "variance_epochs", "chains", "svi_steps", "prior_scale")
        validate(POSITIVE, "head_prior_sigma", "initial_sigma", "beta", "sigma_learning_rate")
        validate(NON_NEGATIVE, "prior_sigma", "head_beta")
        validate(FRACTION, "dropout_rate")
        validate((lambda count: count >= 2, "2 or more"), "samples", "members")
        validate((lambda count: count >= 4, "4 or more"), "chain_draws")
        if len(self.member_runs) == 1:
            raise InputError("inference.member_runs names one run; expected two or more.")
        if self.estimator != "weight_sampling" and not self.is_joint:
            raise InputError(
                f"inference.estimator is {self.estimator!r}, which only the joint fit uses. Set "
                "inference.method=mean_field and inference.fit=joint."
            )

    def get_beta(self, path: str) -> float:
        """Returns the KL weight of the kernel at `path`."""
        return (path == HEAD_KERNEL and self.head_beta) or self.beta

    @property
    def is_joint(self) -> bool:
        return self.method == "mean_field" and self.fit == "joint"


@dataclasses.dataclass(frozen=True)
class EvaluationOptions:
    """The `evaluation` section: decision costs, guarantees and the contents of the report.

    Attributes:
      miss_cost: The cost of a miss relative to a false alarm.
      harm: The relative cost of missing each node, as in "Pneumothorax=5,Mass=2".
      costs: For single-label data, a cost matrix file with one row per true class.
      grades: For ordinal single-label data, the classes from lowest to highest.
      rule: The decision rule: "crm", or "hedged", which may stop at an inner node.
      max_missed: The guaranteed maximum fraction of findings that is missed, or 0 for none.
      min_recall: The guaranteed minimum recall by label, as in "Pneumothorax=0.95".
      rule_out: The guaranteed fraction of abnormal examples that is not ruled out, or 0 for none.
      confidence: The probability that all guarantees hold.
      calibration_fraction: The fraction of training patients held out to calibrate guarantees.
      referral_share: The fraction of validation examples above the referral threshold.
      unfamiliar_share: The fraction of validation examples above the out-of-distribution threshold.
      unfamiliar_images: The number of test images to rescore with noise and flipped, or 0 for none.
      noise_levels: The standard deviations of that noise, on the [-1, 1] scale.
      foreign_dir: A directory or IDX file of out-of-distribution images to detect.
      localise: Whether to score class activation maps against the dataset's bounding boxes.
      group_by: The table columns or DICOM tags that define the report's subgroups.
      unit: "study" pools each test study's images before decisions are made.
      normal_labels: The labels that mean no finding, or "none". By default they are inferred.
    """

    miss_cost: float = DEFAULT_MISS_COST
    harm: str = ""
    costs: str = ""
    grades: str = ""
    rule: str = CRM
    max_missed: float = 0.0
    min_recall: str = ""
    rule_out: float = 0.0
    confidence: float = DEFAULT_CONFIDENCE
    calibration_fraction: float = 0.2
    referral_share: float = 0.2
    unfamiliar_share: float = 0.05
    unfamiliar_images: int = 300
    noise_levels: tuple[float, ...] = (0.2,)
    foreign_dir: str = ""
    localise: bool = False
    group_by: tuple[str, ...] = ()
    unit: str = IMAGE
    normal_labels: str = ""

    def __post_init__(self) -> None:
        validate = functools.partial(_validate_range, "evaluation.", self)
        validate(POSITIVE, "miss_cost", "noise_levels")
        validate(FRACTION, "referral_share", "unfamiliar_share")
        validate(NON_NEGATIVE, "unfamiliar_images")
        validate_choice("evaluation.unit", self.unit, UNITS)
        normalize_group_columns(self.group_by)
        validate(FRACTION, "calibration_fraction")
        validate_choice("evaluation.rule", self.rule, RULES)
        self.get_guarantee_targets()

    def get_guarantee_targets(self) -> RequestedBounds:
        """Returns the requested guarantees, after validating them."""
        recalls = parse_named_values(self.min_recall)
        max_missed, rule_out = self.max_missed or None, self.rule_out or None
        return RequestedBounds(
            max_missed=max_missed, min_recall=recalls, rule_out=rule_out, confidence=self.confidence
        )


@dataclasses.dataclass(frozen=True)
class Experiment:
    """A complete, validated config."""

    seed: int = 0
    data: DataOptions = dataclasses.field(default_factory=DataOptions)
    model: ModelOptions = dataclasses.field(default_factory=ModelOptions)
    loss: LossOptions = dataclasses.field(default_factory=LossOptions)
    train: TrainOptions = dataclasses.field(default_factory=TrainOptions)
    inference: InferenceOptions = dataclasses.field(default_factory=InferenceOptions)
    evaluation: EvaluationOptions = dataclasses.field(default_factory=EvaluationOptions)

    def __post_init__(self) -> None:
        _validate_range("", self, (lambda seed: 0 <= seed < 2**31, "0 to 2147483647"), "seed")
        if self.data.has_features:
            self._validate_feature_settings()
        has_members = self.inference.method == "ensemble" and self.inference.member_runs
        if not (self.train.epochs or self.train.start_from or self.model.weights or has_members):
            raise InputError(
                "train.epochs is 0; use 1 or more, or name a trained model in train.start_from or "
                "model.weights."
            )
        if self.train.stochastic_depth and not self.model.architecture.has_stochastic_depth:
            raise InputError(
                f"train.stochastic_depth is {self.train.stochastic_depth}, but {self.model.name} "
                "has no residual branches that support it. Set it to 0."
            )
        exceeds_trainable = len(SCOPES[self.inference.scope]) > len(SCOPES[self.train.scope])
        if (self.inference.is_joint or self.inference.method == "dropout") and exceeds_trainable:
            raise InputError(
                f"inference.scope is {self.inference.scope!r}, but train.scope is only "
                f"{self.train.scope!r}. Widen train.scope or narrow inference.scope."
            )
        if self.inference.is_joint and not self.train.epochs:
            raise InputError("train.epochs is 0, but inference.fit=joint needs 1 or more.")

    def _validate_feature_settings(self) -> None:
        for key, is_set in {
            "model.name": self.model.name not in (LINEAR, CUSTOM),
            "model.input_scaling": parse_scaling(self.model.input_scaling),
            "train.augmentation": self.train.augmentation,
            "evaluation.unfamiliar_images": self.evaluation.unfamiliar_images,
            "evaluation.foreign_dir": self.evaluation.foreign_dir,
            "evaluation.localise": self.evaluation.localise,
        }.items():
            if is_set:
                raise InputError(f"{key} is set for images, but the data is features. Omit it.")

    def to_json(self) -> dict[str, Any]:
        """Returns the nested config. A custom module is stored as a description, not pickled."""
        content: dict[str, Any] = {"seed": self.seed}
        for name, section in vars(self).items():
            if name != "seed":
                content[name] = {key: _to_json_value(value) for key, value in vars(section).items()}
        return content


def _to_json_value(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_to_json_value(item) for item in value]
    return value if isinstance(value, str | int | float | None) else describe_module(value)
