"""Intercepts a Flax module's linear layers, so that noise can be added without editing it."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from flax import linen as nn
from flax import traverse_util
from jax import Array

LinearModule = nn.Conv | nn.Dense | nn.DenseGeneral | nn.Einsum | nn.ConvTranspose | nn.ConvLocal
# The name of the clone that `Layer.apply_kernel` calls, which must not be intercepted again.
_CLONE_NAME = "bare copy"


class ChannelAxes(NamedTuple):
    """The axes of a layer's input and output that its kernel spans. All others are positions.

    `kernel` holds the kernel's axes that correspond to `input`, or None if there are none.
    """

    input: tuple[int, ...]
    output: tuple[int, ...]
    kernel: tuple[int, ...] | None


class Layer(NamedTuple):
    """An intercepted call to a convolution, dense or einsum layer."""

    path: str
    module: LinearModule
    call: Callable[[Array], Array]
    equation: str = ""

    def apply_kernel(self, x: Array, kernel: Array) -> Array:
        """Applies the layer to `x` with `kernel` replacing its kernel, and without a bias."""
        overrides: dict[str, Any] = {"einsum_str": self.equation} if self.equation else {}
        clone = self.module.clone(parent=None, name=_CLONE_NAME, use_bias=False, **overrides)
        return clone.apply({"params": {"kernel": kernel}}, x)  # type: ignore[return-value]

    @property
    def channels(self) -> ChannelAxes | None:
        """The channel axes, or None for an einsum that sums over positions, reusing a weight."""
        module = self.module
        if isinstance(module, nn.Einsum):
            return _parse_einsum_channels(self.equation)
        if isinstance(module, nn.DenseGeneral):
            inputs, outputs = to_tuple(module.axis), to_tuple(module.features)
            start = len(module.batch_dims)
            kernel = tuple(range(start, start + len(inputs)))
            return ChannelAxes(input=inputs, output=tuple(range(-len(outputs), 0)), kernel=kernel)
        if isinstance(module, nn.ConvLocal):
            return ChannelAxes(input=(-1,), output=(-1,), kernel=None)
        transposed = isinstance(module, nn.ConvTranspose) and module.transpose_kernel
        return ChannelAxes(input=(-1,), output=(-1,), kernel=(-1,) if transposed else (-2,))


# Runs in place of each linear layer: takes the layer and its input, and returns its output.
LayerHook = Callable[[Layer, Array], Array]


def intercept_layers(hook: LayerHook | None) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which `hook` runs in place of each linear layer."""
    if hook is None:
        return contextlib.nullcontext()

    def intercept_call(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        is_layer = isinstance(module, LinearModule) and context.method_name == "__call__"
        if not is_layer or module.name == _CLONE_NAME:
            return call(*args, **kwargs)
        path = "/".join(("params", *module.path, "kernel"))
        if not isinstance(module, nn.Einsum):
            return hook(Layer(path=path, module=module, call=call), *args, *kwargs.values())
        arguments = dict(zip(("inputs", "einsum_str"), args, strict=False)) | kwargs
        x = arguments.pop("inputs")
        equation = (module.einsum_str or arguments["einsum_str"]).replace(" ", "")
        call = functools.partial(call, **arguments)
        return hook(Layer(path=path, module=module, call=call, equation=equation), x)

    return nn.intercept_methods(intercept_call)


class ModuleTrace(NamedTuple):
    """The variables and linear layers that tracing a module found.

    Attributes:
      shapes: The shape and dtype of every variable, by path.
      layers: The channel axes of each called kernel, in call order. None marks a kernel that a hook
        cannot replace, such as the stacked kernels under `nn.scan`.
    """

    shapes: dict[str, jax.ShapeDtypeStruct]
    layers: dict[str, ChannelAxes | None]


def trace_layers(run: Callable[[], Any]) -> ModuleTrace:
    """Abstractly evaluates `run`, which calls a module and returns its nested variables."""
    called: dict[str, tuple[ChannelAxes | None, Any]] = {}

    def record_layer(layer: Layer, x: Array) -> Array:
        output = layer.call(x)
        kernel = nn.unbox(layer.module.get_variable("params", "kernel"))
        called[layer.path] = layer.channels, getattr(kernel, "shape", None)
        return output

    with intercept_layers(record_layer):
        # Pass a new function each time, since JAX would reuse its cached trace of `run`.
        shapes = traverse_util.flatten_dict(jax.eval_shape(lambda: run()), sep="/")
    layers = {
        path: channels if shape == shapes[path].shape else None
        for path, (channels, shape) in called.items()
        if path in shapes
    }
    return ModuleTrace(shapes, layers)


def to_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def _parse_einsum_channels(equation: str) -> ChannelAxes | None:
    inputs, kernel, outputs = equation.replace("->", ",").split(",")
    if set(inputs) - set(kernel) - set(outputs) or "." in kernel:
        return None

    def find_axes(term: str, letters: str) -> tuple[int, ...]:
        before, _, after = term.partition("...")
        indexed = [*enumerate(before), *enumerate(after, -len(after))]
        return tuple(axis for axis, letter in indexed if letter in letters)

    return ChannelAxes(
        input=find_axes(inputs, kernel),
        output=find_axes(outputs, kernel),
        kernel=find_axes(kernel, inputs),
    )
