"""A three-stage classifier as a pure function of a flat dictionary of weights.

Also holds the head's global pooling functions and its class activation maps.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import traverse_util
from jax import Array

from sevjax.core.heads import Head
from sevjax.models import layer_hooks
from sevjax.models.layer_hooks import ChannelAxes, LayerHook, intercept_layers
from sevjax.models.lowering.primitives import on_cpu
from sevjax.models.scaling import Scaling

# The r of log-sum-exp pooling, which tends to the average at 0 and to the maximum at infinity.
SHARPNESS = 1.0

# Keys are paths of the form "collection/stage/layer/name", as in "params/head/kernel". Values are
# host or device arrays.
Weights = dict[str, Any]

STAGES = ("trunk", "last_block", "head")
SCOPES = {"all": STAGES, "last_block": STAGES[1:], "head": STAGES[2:]}
HEAD_KERNEL, HEAD_BIAS = "params/head/kernel", "params/head/bias"

# Above this logit, a float32 probability rounds to 1 and its gradient is zero.
LOGIT_LIMIT = 12.0


def _log_sum_exp(features: Array) -> Array:
    """Shifts [B, H, W, C] `features` to average to log(mean(exp(r x))) / r (Wang et al., 2017).

    The head always averages its input, so with a shift, activation maps need no special case.
    """
    x, axes = features.astype(jnp.float32), tuple(range(1, features.ndim - 1))
    position_count = x[0, ..., 0].size
    pooled = jax.nn.logsumexp(SHARPNESS * x, axes, 1 / position_count, keepdims=True) / SHARPNESS
    return (x + pooled - x.mean(axes, keepdims=True)).astype(features.dtype)


POOLINGS: dict[str, Callable[[Array], Array]] = {
    "average": lambda features: features,
    "log_sum_exp": _log_sum_exp,
}


def get_stage(path: str) -> str:
    return path.split("/")[1]


def get_downstream_stages(paths: Iterable[str]) -> tuple[str, ...]:
    """Returns the earliest stage that contains one of `paths`, and all later stages."""
    return STAGES[min(STAGES.index(get_stage(path)) for path in paths) :]


def global_pool(features: Array) -> Array:
    """Averages [B, H, W, C] `features` over their positions. [B, C] features pass through."""
    return features.astype(jnp.float32).reshape(len(features), -1, features.shape[-1]).mean(1)


class Classifier(nn.Module):
    trunk: nn.Module
    last_block: nn.Module
    outputs: int
    scaling: Scaling | None = None
    pooling: str = "average"

    @nn.compact
    def __call__(
        self,
        x: Array,
        stages: Sequence[str] = STAGES,
        training: Sequence[str] = (),
        fuse_scaling: bool = False,
    ) -> Array:
        for stage in stages:
            if stage == "trunk":
                scaled = self.scaling(x) if self.scaling else x
                hook = None
                if self.scaling and fuse_scaling and scaled.shape != x.shape:
                    hook = self.scaling.build_fused_hook(x, scaled)
                with intercept_layers(hook):
                    x = self.trunk(scaled, stage in training)
            elif stage == "last_block":
                x = POOLINGS[self.pooling](self.last_block(x, stage in training))
            else:
                head = nn.Dense(self.outputs, kernel_init=nn.initializers.zeros, name=stage)
                x = head(global_pool(x))
        return x


@dataclasses.dataclass(frozen=True, eq=False)
class Network:
    """A classifier for images of one shape, which computes in `precision` from float32 weights."""

    classifier: Classifier
    image_shape: tuple[int, int, int]
    precision: str = "float32"

    def init(self, key: Array) -> Weights:
        variables = self.classifier.init(key, jnp.zeros((1, *self.image_shape)))
        return traverse_util.flatten_dict(variables, sep="/")

    def apply(
        self,
        weights: Weights,
        x: Array,
        stages: Sequence[str] = STAGES,
        *,
        training: Sequence[str] = (),
        hook: LayerHook | None = None,
        key: Array | None = None,
    ) -> tuple[Array, Weights]:
        """Runs `stages` on their input `x`.

        Args:
          weights: The weights of the whole network.
          x: [B, S, S, C] images in [-1, 1], or the output of the stage that precedes `stages`.
          stages: Consecutive names from `STAGES`.
          training: The stages that use batch statistics and update their running statistics.
          hook: Runs in place of each linear layer.
          key: The PRNG key for stochastic depth and for a custom module's dropout.

        Returns:
          The last stage's output (float32 [B, K] logits for the head), and the running statistics.
        """
        # A hook adds noise per input channel, so it needs the unfused channels.
        fuse_scaling = hook is None and bool(training) and on_cpu() and jax.device_count() == 1
        # On CPU, bfloat16 is fast only inside matmuls, so activations stay in float32.
        cpu_bfloat16 = on_cpu() and self.precision == "bfloat16"
        precision = jax.default_matmul_precision("bfloat16") if cpu_bfloat16 else nullcontext()
        with intercept_layers(hook), precision:
            output, statistics = self.classifier.apply(
                traverse_util.unflatten_dict(weights, sep="/"),
                x.astype("float32" if cpu_bfloat16 else self.precision),
                stages,
                training,
                fuse_scaling,
                mutable=["batch_stats"],
                rngs=None if key is None else {"dropout": key},
            )
        return output, traverse_util.flatten_dict(statistics, sep="/")

    @functools.cached_property
    def _module_trace(self) -> layer_hooks.ModuleTrace:
        return layer_hooks.trace_layers(lambda: self.init(jax.random.key(0)))

    @property
    def shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        return self._module_trace.shapes

    @property
    def layers(self) -> dict[str, ChannelAxes | None]:
        """The channel axes of each linear layer, keyed by kernel path. See `trace_layers`."""
        return self._module_trace.layers

    @functools.cached_property
    def has_feature_map(self) -> bool:
        """Whether the head pools a spatial feature map, which class activation maps require."""
        images = jnp.zeros((1, *self.image_shape))
        apply_backbone = functools.partial(self.apply, x=images, stages=STAGES[:-1])
        return jax.eval_shape(apply_backbone, self.shapes)[0].ndim == 4

    def get_kernel_paths(self, scope: str = "all") -> tuple[str, ...]:
        """Returns the kernel paths in `scope` in call order, then uncalled ones, as in an LSTM."""
        kernels = [path for path in self.shapes if path.endswith("/kernel")]
        parameters = [path for path in kernels if path.startswith("params/")]
        paths = dict.fromkeys([*self.layers, *parameters])
        return tuple(path for path in paths if get_stage(path) in SCOPES[scope])


def compute_activation_maps(
    network: Network, weights: Weights, x: Array, stages: tuple[str, ...], head: Head
) -> Array:
    """Returns [B, H, W, L] class activation maps (Zhou et al., 2016) for the input `x` of `stages`.

    With one sigmoid per label, a map's mean plus the head's bias is the label's logit. If a label
    depends on several logits, their maps are weighted by the gradient of its log-probability.
    """
    features = network.apply(weights, x, stages[:-1])[0].astype(jnp.float32)
    logits = jnp.clip(network.apply(weights, features, ("head",))[0], -LOGIT_LIMIT, LOGIT_LIMIT)
    jacobians = jax.vmap(jax.jacobian(lambda row: jnp.log(head.probabilities(row))))(logits)
    jacobians /= jnp.abs(jacobians).max(-1, keepdims=True) + jnp.finfo(jacobians.dtype).tiny
    return jnp.einsum("bhwc,ck,blk->bhwl", features, weights[HEAD_KERNEL], jacobians)


def find_peaks(maps: Array, resolution: int = 64) -> Array:
    """Returns the [N, 2] smoothed peaks (x, y) of [N, H, W] `maps`, as fractions of the size."""
    smoothed = jax.image.resize(maps, (len(maps), resolution, resolution), "cubic")
    row, column = jnp.divmod(smoothed.reshape(len(maps), -1).argmax(-1), resolution)
    return (jnp.stack([column, row], -1) + 0.5) / resolution
