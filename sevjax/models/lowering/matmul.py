"""Matrix multiplication and attention on CPU, in the forms that XLA compiles to its fast kernels.

bfloat16 is used only for matmul operands and storage, since CPUs have few other instructions for
it. XLA's built-in casts also check for NaN, and are two to four times slower than `cast_bits`.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax import Array, lax

# bfloat16 is the upper 16 bits of float32.
HALF_BITS = np.uint32(16)

# The gradients with respect to a lowering's two operands.
Gradients = tuple[Array, Array]


def is_bf16_matmul() -> bool:
    """Returns whether `jax.default_matmul_precision("bfloat16")` is active."""
    return jax.config.values["jax_default_matmul_precision"] == "bfloat16"


def get_operand_dtype() -> Any:
    return jnp.bfloat16 if is_bf16_matmul() else jnp.float32


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _cast_bits(x: Array, dtype: Any) -> Array:
    if dtype == jnp.float32:
        bits = lax.bitcast_convert_type(x, np.uint16).astype(np.uint32)
        return lax.bitcast_convert_type(lax.shift_left(bits, HALF_BITS), dtype)
    bits = lax.bitcast_convert_type(x, np.uint32)
    round_to_even = np.uint32(0x7FFF) + (lax.shift_right_logical(bits, HALF_BITS) & np.uint32(1))
    upper = lax.shift_right_logical(bits + round_to_even, HALF_BITS)
    return lax.bitcast_convert_type(upper.astype(np.uint16), dtype)


_cast_bits.defjvp(lambda dtype, x, tangent: (_cast_bits(*x, dtype), tangent[0].astype(dtype)))


def cast_bits(x: Array, dtype: Any) -> Array:
    """Returns `x.astype(dtype)` between float32 and bfloat16, using bit operations."""
    return x if x.dtype == dtype else _cast_bits(x, dtype)


def apply_as_uint16(function: Callable[..., Array], *arrays: Array) -> Array:
    """Applies `function`, which only copies or zeroes, without XLA's round trip through float32."""
    if arrays[0].dtype != jnp.bfloat16:
        return function(*arrays)

    @jax.custom_jvp
    def apply_to_bits(*arrays: Array) -> Array:
        result = function(*(lax.bitcast_convert_type(array, np.uint16) for array in arrays))
        return lax.bitcast_convert_type(result, jnp.bfloat16)

    apply_to_bits.defjvp(lambda values, tangents: (apply_to_bits(*values), function(*tangents)))
    return apply_to_bits(*arrays)


def define_lowering(forward: Callable[..., Array], backward: Callable[..., Gradients]) -> Callable:
    """Returns `forward(plan, left, right)` with `backward` as its VJP, traced once per shape."""
    forward, backward = (jax.jit(part, static_argnums=0) for part in (forward, backward))
    lowered = jax.custom_vjp(forward, nondiff_argnums=(0,))

    def compute_gradients(plan: Any, operands: tuple[Array, Array], gradient: Array) -> Gradients:
        # Without the barrier, XLA computes kernel gradients last, once their operands are uncached.
        return lax.optimization_barrier(backward(plan, *operands, gradient))

    lowered.defvjp(lambda plan, *operands: (forward(plan, *operands), operands), compute_gradients)
    return lowered


def multiply(left: Array, right: Array, right_axis: int = -2) -> Array:
    """Returns `left @ right`, or `left @ right.mT` if `right_axis` is -1, with equal batch axes.

    XLA uses a CPU's bfloat16 instructions only for a float32 result of untransposed operands.
    """
    batch = tuple(range(left.ndim - 2))
    dimensions = ((left.ndim - 1,), (right_axis % right.ndim,)), (batch, batch)
    return lax.dot_general(left, right, dimensions, preferred_element_type="float32")


def multiply_transposed(left: Array, right: Array) -> Array:
    """Returns `left.mT @ right` for [..., N, I] and [..., N, O] arrays, as in a kernel's gradient.

    The fast kernels do not accept a transposed layout for the first operand. So the narrower
    operand goes first as a transposed copy, unless transposing the result costs more than it saves.
    """
    (rows, inputs), outputs = left.shape[-2:], right.shape[-1]
    if rows * (inputs - outputs) <= 2 * inputs * outputs:
        return multiply(_transpose_copy(left, jnp.matrix_transpose), right)
    product = multiply(_transpose_copy(right, jnp.matrix_transpose), left)
    return lax.optimization_barrier(product).mT


def _transpose_copy(array: Array, transpose: Callable[[Array], Array]) -> Array:
    """Returns `transpose(array)` as a separate copy, since fused work would not vectorize."""
    # Without the extra axis, XLA would change only the layout instead of copying.
    return lax.optimization_barrier(transpose(lax.optimization_barrier(array))[None])[0]


def _matmul_fwd(dtype: Any, left: Array, right: Array) -> Array:
    return multiply(cast_bits(left, dtype), cast_bits(right, dtype))


def _matmul_bwd(dtype: Any, left: Array, right: Array, gradient: Array) -> Gradients:
    left, right, gradient = (cast_bits(array, dtype) for array in (left, right, gradient))
    return multiply(gradient, right, -1), multiply_transposed(left, gradient)


# Takes (dtype, left, right), and returns float32 `left @ right` from operands rounded to `dtype`.
multiply_rounded = define_lowering(_matmul_fwd, _matmul_bwd)


def _swap_heads(x: Array) -> Array:
    return x.swapaxes(1, 2)


@functools.partial(jax.jit, static_argnums=0)
def _attention_fwd(dtype: Any, *tokens: Array) -> tuple[Array, tuple[Array, ...]]:
    queries, keys, values = (_transpose_copy(cast_bits(qkv, dtype), _swap_heads) for qkv in tokens)
    weights = cast_bits(nn.softmax(multiply(queries, keys, -1)), dtype)
    output = multiply(weights, values)
    return _swap_heads(output), (queries, keys, values, weights, output)


@functools.partial(jax.jit, static_argnums=0)
def _attention_bwd(dtype: Any, saved: tuple[Array, ...], gradient: Array) -> tuple[Array, ...]:
    queries, keys, values, weights, output = saved
    gradient = _transpose_copy(gradient, _swap_heads)
    # The softmax Jacobian's Σ weight × gradient, summed over channels instead of over all keys.
    average = (gradient * output).sum(-1, keepdims=True)
    gradient = cast_bits(gradient, dtype)
    d_scores = cast_bits(weights, jnp.float32) * (multiply(gradient, values, -1) - average)
    d_scores = cast_bits(d_scores, dtype)
    gradients = (
        multiply(d_scores, keys),
        multiply_transposed(d_scores, queries),
        multiply_transposed(weights, gradient),
    )
    return tuple(lax.optimization_barrier(_swap_heads(array)) for array in gradients)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def cpu_attention(dtype: Any, queries: Array, keys: Array, values: Array) -> Array:
    """Computes attention on [B, N, heads, C] tokens, with matmul operands in `dtype`."""
    return _attention_fwd(dtype, queries, keys, values)[0]


cpu_attention.defvjp(_attention_fwd, _attention_bwd)
