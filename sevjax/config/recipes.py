"""Resolves the settings that are "auto": each architecture's training recipe, and precision."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sevjax.config.options import Experiment
from sevjax.errors import validate_choice
from sevjax.models.architectures import ARCHITECTURES, CUSTOM
from sevjax.models.lowering.primitives import on_cpu
from sevjax.models.scaling import NO_SCALING, SCALING_FROM_WEIGHTS

AUTO = "auto"
CPU_INFO_PATH = Path("/proc/cpuinfo")
type Settings = dict[str, Any]

# The recipe for randomly initialized networks, and for reproducing papers.
PLAIN_RECIPE: Settings = {
    "model.input_scaling": NO_SCALING,
    "train.learning_rate": 5e-4,
    "train.head_learning_rate": 0.0,
    "train.layer_decay": 1.0,
    "train.warm_up": 0.3,
    "train.weight_decay": 0.0,
    "train.clip_norm": 0.0,
    "train.ema_span": 0.0,
    "train.stochastic_depth": 0.0,
    "train.crop": 0.0,
    "train.brightness": 0.0,
    "train.contrast": 0.0,
}
AUTOMATIC_KEYS = ("train.recipe", *PLAIN_RECIPE)

# A new head starts at zero, and would underfit at the low learning rate that a transformer needs.
MIN_HEAD_LEARNING_RATE = 1e-3
_CONVNEXTS = ("convnext_tiny", "convnext_small", "convnext_base", "convnext_large")
_VITS = ("vit_tiny", "vit_small", "vit_base", "vit_large")
_NO_COLOR_JITTER = {"train.brightness": 0.0, "train.contrast": 0.0}
_UNTUNED = PLAIN_RECIPE | {"model.input_scaling": SCALING_FROM_WEIGHTS}
_FINE_TUNING = _UNTUNED | {
    "train.warm_up": 0.1,
    "train.weight_decay": 0.05,
    "train.clip_norm": 1.0,
    "train.ema_span": 0.25,
    "train.crop": 0.25,
    "train.brightness": 0.2,
    "train.contrast": 0.25,
}


def _make_recipe(rate: float, layer_decay: float = 1.0, stochastic_depth: float = 0.0) -> Settings:
    return _FINE_TUNING | {
        "train.learning_rate": rate,
        "train.head_learning_rate": max(rate, MIN_HEAD_LEARNING_RATE),
        "train.layer_decay": layer_decay,
        "train.stochastic_depth": stochastic_depth,
    }


# The recipes for pretrained weights. docs/reference/models.md describes which were tuned, and how.
TUNED_RECIPES: dict[str, Settings] = {
    "densenet121": _make_recipe(5e-4) | _NO_COLOR_JITTER,
    "resnet18": _make_recipe(3e-3),
    "resnet50": _make_recipe(1e-3),
    "wide_resnet50": _make_recipe(2e-4),
    "mobilenet_v2": _make_recipe(1e-3),
    "shufflenet_v2": _make_recipe(1e-3),
    "efficientnet_b4": _make_recipe(3e-3),
    **dict.fromkeys(_CONVNEXTS, _make_recipe(3e-4, 0.85, 0.1)),
    **dict.fromkeys(_VITS, _make_recipe(2e-4, 0.85, 0.1) | _NO_COLOR_JITTER),
    **dict.fromkeys(("dinov2_small", "dinov2_base", "dinov2_large"), _make_recipe(4e-5, 0.85, 0.1)),
    **dict.fromkeys(("lenet5", "linear", "densenet_small", CUSTOM), _UNTUNED),
}


def apply_recipe(settings: Mapping[str, Any]) -> Settings:
    """Returns `settings`, by dotted key, with the recipe's values in place of "auto"."""
    name, model = settings["train.recipe"], settings["model.name"]
    validate_choice("train.recipe", name, (AUTO, "tuned", "plain"))
    validate_choice("model.name", model, [*ARCHITECTURES, CUSTOM])
    if name == AUTO:
        name = "tuned" if settings["model.pretrained"] else "plain"
    recipe = dict(TUNED_RECIPES[model] if name == "tuned" else PLAIN_RECIPE)
    if settings["model.weights"]:
        recipe["model.input_scaling"] = SCALING_FROM_WEIGHTS
    rate, head_rate = settings["train.learning_rate"], recipe["train.head_learning_rate"]
    # An explicit learning rate also applies to the head if it is higher, or only the head trains.
    if rate != AUTO and (rate > head_rate or settings["train.scope"] == "head"):
        recipe["train.head_learning_rate"] = 0.0
    automatic = {key: value for key, value in recipe.items() if settings[key] == AUTO}
    return {**settings, **automatic, "train.recipe": name}


def choose_precision(experiment: Experiment, resumed_precision: str | None = None) -> str:
    """Returns bfloat16 where it is faster. On a CPU, a resumed run keeps `resumed_precision`."""
    if experiment.train.precision != "auto":
        return experiment.train.precision
    if experiment.data.has_features:
        return "float32"  # bfloat16 would round away small differences in large features.
    if not on_cpu():
        return "bfloat16"
    # Custom layers do not use the CPU's bfloat16 instructions.
    is_faster = has_bfloat16_instructions() and not experiment.model.custom_parts
    return resumed_precision or ("bfloat16" if is_faster else "float32")


def has_bfloat16_instructions() -> bool:
    return CPU_INFO_PATH.exists() and "avx512_bf16" in CPU_INFO_PATH.read_text().split()
