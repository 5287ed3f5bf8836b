"""Rebuilds a run's classifier, or its ensemble of different architectures, from stored specs."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array

from sevjax.errors import InputError
from sevjax.models.architectures import ARCHITECTURES, CUSTOM, Identity, ModelOptions
from sevjax.models.network import STAGES, Classifier, global_pool
from sevjax.models.scaling import Scaling


class Backbones(nn.Module):
    """Concatenates the members' pooled features to [B, C], resizing the images for each member."""

    members: Sequence[Classifier]
    image_sizes: Sequence[int]

    def __call__(self, images: Array, train: bool) -> Array:
        features = []
        for member, size in zip(self.members, self.image_sizes, strict=True):
            shape = (len(images), size, size, images.shape[-1])
            resized = jax.image.resize(images.astype(jnp.float32), shape, "linear")
            features.append(global_pool(member(resized.astype(images.dtype), STAGES[:-1])))
        return jnp.concatenate(features, -1)


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    """One backbone and its input preprocessing. Without `scaling`, its inputs are in [-1, 1]."""

    name: str
    image_size: int
    scaling: Scaling | None = None
    pooling: str = "average"

    def to_json(self) -> dict[str, Any]:
        scaling = self.scaling
        return {
            "name": self.name,
            "image_size": self.image_size,
            "scaling": {"mean": scaling.mean, "std": scaling.std} if scaling else None,
            "pooling": self.pooling,
        }

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "ModelSpec":
        scaling = content["scaling"]
        return cls(
            name=content["name"],
            image_size=content["image_size"],
            scaling=Scaling.from_mean_std(scaling["mean"], scaling["std"]) if scaling else None,
            pooling=content["pooling"],
        )


def build_classifier(
    specs: Sequence[ModelSpec], output_count: int, model: ModelOptions, stochastic_depth: float = 0
) -> Classifier:
    """Builds the classifier of one spec, or an ensemble of several. `model` may hold a module."""
    if len(specs) > 1:
        members = tuple(build_classifier([member], output_count, model) for member in specs)
        sizes = tuple(member.image_size for member in specs)
        trunk: nn.Module = Backbones(members, sizes)
        return Classifier(trunk=trunk, last_block=Identity(), outputs=output_count)
    [spec] = specs
    if spec.name not in (*ARCHITECTURES, model.name):
        hint = "Pass its config file with --config" if spec.name == CUSTOM else "Upgrade sevjax"
        raise InputError(f"A run holds the model {spec.name!r}, which is unknown here. {hint}.")
    architecture = ARCHITECTURES.get(spec.name) or model.architecture
    arguments = (stochastic_depth,) if architecture.has_stochastic_depth else ()
    trunk, last_block = architecture.build(*arguments)
    return Classifier(trunk, last_block, output_count, scaling=spec.scaling, pooling=spec.pooling)
