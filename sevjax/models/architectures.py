"""The registry of architectures, and the `model.*` options that select one."""

import dataclasses
import functools
import inspect
import re
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from flax import linen as nn

from sevjax.errors import InputError, validate_choice
from sevjax.models.backbones.convnext import convnext
from sevjax.models.backbones.densenet import densenet
from sevjax.models.backbones.lenet import lenet5
from sevjax.models.backbones.linear import LINEAR, Standardise
from sevjax.models.backbones.mobilenet import efficientnet_b4, mobilenet_v2
from sevjax.models.backbones.resnet import BASIC, BOTTLENECK, WIDE_BOTTLENECK, Branch, resnet
from sevjax.models.backbones.shufflenet import shufflenet_v2
from sevjax.models.backbones.vit import CHANNELS_PER_HEAD, DINOV2, TIMM, vit
from sevjax.models.layer_hooks import to_tuple
from sevjax.models.network import POOLINGS
from sevjax.models.scaling import IMAGENET, MINUS_ONE_TO_ONE, NO_SCALING, Scaling, parse_scaling

CUSTOM = "custom"
# Python 3.13 and 3.14 add these to a dataclass.
GENERATED_METHODS = ("__replace__", "__annotate_func__")


class Identity(nn.Module):
    def __call__(self, x: Any, train: bool) -> Any:
        return x


@dataclasses.dataclass(frozen=True)
class Architecture:
    """A backbone in two parts, each called as `part(x, train)`, and its pretrained weights.

    Attributes:
      build: Returns the trunk and the last block.
      default_weights: The Hugging Face "repository@commit" of the default weights, if any.
      name_pattern: A regex for the architecture's name in other libraries' configs.
      head_name: The name of the head in PyTorch's state dict.
      scaling: The input normalization that the default weights expect.
      cropping_stride: The total stride in pixels if pooling drops odd edges, and otherwise 0.
      has_stochastic_depth: Whether `build` takes a stochastic depth rate.
    """

    build: Callable[..., tuple[nn.Module, nn.Module]]
    default_weights: str = ""
    name_pattern: str = ""
    head_name: str = "classifier"
    scaling: Scaling | None = IMAGENET
    cropping_stride: int = 0
    has_stochastic_depth: bool = False

    @property
    def repository(self) -> str:
        return self.default_weights.partition("@")[0]

    def compute_map_coverage(self, image_size: int, map_size: int) -> float:
        """Returns the fraction of `image_size`, from the top left, that the last map covers."""
        return min(1.0, map_size * self.cropping_stride / image_size) or 1.0


def _define_resnet(name: str, blocks: Sequence[int], branch: Branch, weights: str) -> Architecture:
    build = functools.partial(resnet, blocks, branch)
    return Architecture(
        build, default_weights=weights, name_pattern=name, head_name="fc", has_stochastic_depth=True
    )


def _define_convnext(size: str, stage3_blocks: int, width: int, weights: str = "") -> Architecture:
    return Architecture(
        build=functools.partial(convnext, (3, 3, stage3_blocks, 3), width),
        default_weights=weights,
        name_pattern=f"convnext_{size}",
        head_name="head.fc",
        cropping_stride=32,
        has_stochastic_depth=True,
    )


def _define_vit(size: str, width: int, depth: int, weights: str = "") -> Architecture:
    return Architecture(
        build=functools.partial(vit, TIMM, 16, width, depth),
        default_weights=weights,
        name_pattern=rf"(vi|dei)t_{size}_patch16_\d+",
        head_name="head",
        scaling=MINUS_ONE_TO_ONE,
        has_stochastic_depth=True,
    )


def _define_dinov2(width: int, depth: int, weights: str = "") -> Architecture:
    build = functools.partial(vit, DINOV2, 14, width, depth)
    name = f"dinov2, {width} wide, {width // CHANNELS_PER_HEAD} heads, gelu, epsilon 1e-06"
    return Architecture(
        build=build,
        default_weights=weights,
        name_pattern=name,
        cropping_stride=14,
        has_stochastic_depth=True,
    )


ARCHITECTURES = {
    "lenet5": Architecture(lenet5, scaling=None),
    LINEAR: Architecture(lambda: (Standardise(), Identity()), scaling=None),
    "densenet121": Architecture(
        functools.partial(densenet, (6, 12, 24, 16), 32),
        default_weights="timm/densenet121.tv_in1k@f0d0f2698a02cb133b09d48396db6e1e46fe9f3b",
        name_pattern="densenet121",
        cropping_stride=32,
    ),
    "densenet_small": Architecture(
        functools.partial(densenet, (3, 4, 4), 16), scaling=None, cropping_stride=16
    ),
    "resnet18": _define_resnet(
        "resnet18",
        (2, 2, 2, 2),
        BASIC,
        "timm/resnet18.a1_in1k@491b427b45c94c7fb0e78b5474cc919aff584bbf",
    ),
    "resnet50": _define_resnet(
        "resnet50",
        (3, 4, 6, 3),
        BOTTLENECK,
        "timm/resnet50.a1_in1k@767268603ca0cb0bfe326fa87277f19c419566ef",
    ),
    "wide_resnet50": _define_resnet(
        "wide_resnet50_2",
        (3, 4, 6, 3),
        WIDE_BOTTLENECK,
        "timm/wide_resnet50_2.tv_in1k@343c5fa59ca8a131e0cdf42144a641b36a0387c2",
    ),
    "mobilenet_v2": Architecture(
        mobilenet_v2,
        default_weights="timm/mobilenetv2_100.ra_in1k@5afa12513b048c79b9147a5d210e9bdc50035481",
        name_pattern="mobilenetv2_100",
        has_stochastic_depth=True,
    ),
    "shufflenet_v2": Architecture(shufflenet_v2, head_name="fc"),
    "efficientnet_b4": Architecture(
        efficientnet_b4,
        default_weights="timm/efficientnet_b4.ra2_in1k@442c00e15609ff467772913d230768706a406aca",
        name_pattern="efficientnet_b4",
        has_stochastic_depth=True,
    ),
    "convnext_tiny": _define_convnext(
        "tiny", 9, 96, "timm/convnext_tiny.fb_in22k@342f2588bb2ea79d793d0712c9be16ec6ae0149a"
    ),
    "convnext_small": _define_convnext("small", 27, 96),
    "convnext_base": _define_convnext("base", 27, 128),
    "convnext_large": _define_convnext("large", 27, 192),
    "vit_tiny": _define_vit("tiny", 192, 12),
    "vit_small": _define_vit(
        "small",
        384,
        12,
        "timm/vit_small_patch16_224.augreg_in21k@e92009a28e352478c6e975418e05faa03b337559",
    ),
    "vit_base": _define_vit(
        "base",
        768,
        12,
        "timm/vit_base_patch16_224.augreg_in21k@bb70896cd6bffdd579c3d4f7284f39d0c4ab46c3",
    ),
    "vit_large": _define_vit("large", 1024, 24),
    "dinov2_small": _define_dinov2(
        384, 12, "facebook/dinov2-small@ed25f3a31f01632728cabb09d1542f84ab7b0056"
    ),
    "dinov2_base": _define_dinov2(
        768, 12, "facebook/dinov2-base@f9e44c814b77203eaa57a6bdbbd535f21ede1415"
    ),
    "dinov2_large": _define_dinov2(1024, 24),
}
# Compatible weights with no verified commit to pin. Users must name them explicitly.
_UNPINNED_WEIGHTS = {
    "convnext_small": "timm/convnext_small.fb_in22k",
    "convnext_base": "timm/convnext_base.fb_in22k",
    "convnext_large": "timm/convnext_large.fb_in22k",
    "vit_tiny": "timm/vit_tiny_patch16_224.augreg_in21k",
    "vit_large": "timm/vit_large_patch16_224.augreg_in21k",
    "dinov2_large": "facebook/dinov2-large",
}


def get_normalized_source(function: Callable) -> str:
    """Returns the source of `function` without comments and whitespace."""
    return re.sub(r"#.*|\s", "", inspect.getsource(function))


def get_field_names(module: nn.Module | type[nn.Module]) -> list[str]:
    fields = dataclasses.fields(module)
    return [field.name for field in fields if field.name not in ("parent", "name")]


def describe_module(module: nn.Module, include_generated: bool = False) -> str:
    """Returns the class name of a user's module, and a checksum of its fields and methods.

    The description replaces the module in `config.json`, and so in a run directory's name.

    Args:
      module: The user's module.
      include_generated: Also covers the methods that Python 3.13 and later add to a dataclass,
        as version 0.2 did.
    """
    methods = [
        inspect.unwrap(member)
        for name, member in vars(type(module)).items()
        if inspect.isfunction(member) and (include_generated or name not in GENERATED_METHODS)
    ]
    code = [
        get_normalized_source(method)
        for method in methods
        if method.__name__ == "__call__" or not method.__name__.startswith("__")
        if Path(method.__code__.co_filename).is_file()
    ]
    values = [
        describe_module(value, include_generated) if isinstance(value, nn.Module) else value
        for value in (getattr(module, name) for name in get_field_names(module))
    ]
    fields = re.sub(r" at 0x\w+", "", repr(values))
    return f"{type(module).__name__} {zlib.crc32(repr((fields, code)).encode()):08x}"


@dataclasses.dataclass(frozen=True)
class ModelOptions:
    """The options that select the network to train.

    Attributes:
      name: One of `ARCHITECTURES`, or "custom" for `module`.
      pretrained: Whether to initialize from `weights`, or else from the default weights.
      weights: A Hugging Face "repository[@revision]", a directory or a safetensors file.
      labels: The label of each output of the head in `weights`, in order, to reuse that head.
      input_scaling: "own" follows the weights' config. See `parse_scaling` for other values.
      pooling: The global pooling of the last feature map; one of `POOLINGS`.
      module: For "custom", set in a config file: a Flax module called as `module(images, train)`
        that returns [B, H, W, C] or [B, C] features, or a (trunk, last block) pair of them.
    """

    name: str = "densenet121"
    pretrained: bool = True
    weights: str = ""
    module: Any = None
    labels: str = ""
    input_scaling: str = NO_SCALING
    pooling: str = "average"

    def __post_init__(self) -> None:
        validate_choice("model.name", self.name, [*ARCHITECTURES, CUSTOM])
        validate_choice("model.pooling", self.pooling, POOLINGS)
        parse_scaling(self.input_scaling)
        # A run's config.json stores a description string instead of the module.
        has_module = not all(isinstance(part, str | None) for part in to_tuple(self.module))
        if self.name == CUSTOM and not has_module:
            raise InputError(
                "model.name is 'custom', so pass a config file (--config) that sets "
                "config.model.module to the Flax module."
            )
        if has_module:
            _validate_modules(self.module)
        if self.pretrained and not (self.weights or self.architecture.default_weights):
            raise InputError(
                f"{self.name} has no default weights. Pass --config.model.weights="
                f"{_UNPINNED_WEIGHTS.get(self.name, 'FILE')}, or --config.model.pretrained=False."
            )
        if self.labels and not self.weights:
            raise InputError(
                "model.labels names the outputs of the head in model.weights, which is not set. "
                "To choose the labels to train on, use data.labels."
            )
        if self.weights and not self.pretrained:
            raise InputError("model.weights is set, so pass --config.model.pretrained=True.")

    @property
    def custom_parts(self) -> tuple[nn.Module, ...]:
        """The user's one or two modules if `name` is "custom", and otherwise ()."""
        return to_tuple(self.module) if self.name == CUSTOM else ()

    @property
    def architecture(self) -> Architecture:
        if self.name != CUSTOM:
            return ARCHITECTURES[self.name]
        trunk, last_block, *_ = *self.custom_parts, Identity()
        return Architecture(lambda: (trunk, last_block), scaling=None)


def _validate_modules(module: Any) -> None:
    parts = to_tuple(module)
    are_modules = all(isinstance(part, nn.Module) and callable(part) for part in parts)
    if len(parts) not in (1, 2) or not are_modules:
        raise InputError(
            f"model.module is {module!r:.100}; pass a flax.linen module that has __call__, as in "
            "Backbone(), or a (trunk, last block) pair of them."
        )
    for part in parts:
        # Such a module would run, but with the modes of its dropout and BatchNorm inverted.
        for name in list(inspect.signature(part).parameters)[1:2]:
            if name in ("deterministic", "use_running_average", "inference", "eval"):
                raise InputError(
                    f"{type(part).__name__} is called as module(images, train), but its second "
                    f"argument is `{name}`. Take `train` there, and use `not train` for {name}."
                )
