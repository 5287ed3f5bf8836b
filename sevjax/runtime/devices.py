"""Data parallelism over a device mesh, and XLA's compiler options and compilation cache.

Batches are sharded over the mesh, and everything else is replicated.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.stages import Wrapped

from sevjax.errors import InputError
from sevjax.files.storage import get_cache_directory
from sevjax.models.lowering.primitives import FULL_AUTOTUNING, on_cpu, on_gpu

CPU_OPTIONS = {
    # The default schedule keeps 40% more memory alive, to overlap operations.
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
    # Keeps the primitives' barriers until loops are fused, so cheap work is not repeated.
    "xla_disable_hlo_passes": "cse_barrier_expander",
    # Leaves convolutions to Eigen, since YNNPACK's run on one core under jax 0.10.
    "xla_cpu_experimental_ynn_fusion_type": (
        "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE"
    ),
    "xla_cpu_prefer_vector_width": 512,
}
# These shorten compilation. Convolutions are still autotuned, since they are very slow otherwise.
GPU_OPTIONS = {
    # Matmuls use cuBLAS's heuristic choice, instead of compiling and timing many kernels.
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_blas_max_algorithms": 1,
    # The fusion autotuner would compile and time several variants of each reduction.
    "xla_gpu_experimental_enable_fusion_autotuner": False,
}
# Full autotuning takes about 80 s longer on an H100, and saves a ninth of DenseNet's step time.
MIN_AUTOTUNE_PIXELS = 3_000_000 * 224**2


def use_full_precision[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Runs `function` with float32 matmuls. JAX defaults to bfloat16 on TPU and TF32 on GPU."""

    @functools.wraps(function)
    def call_function(*args: P.args, **kwargs: P.kwargs) -> R:
        with jax.default_matmul_precision("highest"):
            return function(*args, **kwargs)

    return call_function


@contextlib.contextmanager
def configure_autotuning(pixels: int) -> Iterator[None]:
    """Enables full GPU autotuning in this block if the step will process enough `pixels`."""
    token = FULL_AUTOTUNING.set(pixels > MIN_AUTOTUNE_PIXELS)
    try:
        yield
    finally:
        FULL_AUTOTUNING.reset(token)


def get_compiler_options() -> dict[str, Any]:
    """Returns the options that this XLA version supports. They affect only speed."""
    skips_autotuning = on_gpu() and not FULL_AUTOTUNING.get()
    options = CPU_OPTIONS if on_cpu() else GPU_OPTIONS if skips_autotuning else {}
    if _supports_options(*options.items()):
        return dict(options)
    return dict(filter(_supports_options, options.items()))


@functools.cache
def _supports_options(*options: tuple[str, Any]) -> bool:
    try:
        jax.jit(lambda: 0, compiler_options=dict(options)).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True


def enable_compilation_cache() -> None:
    """Enables the persistent compilation cache. This is process-wide, so only commands call it."""
    if jax.distributed.is_initialized() and on_gpu():
        # Hosts share autotuning results, so a host that compiles would deadlock waiting for a host
        # that had a cache hit.
        jax.config.update("jax_enable_compilation_cache", False)
    elif not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(get_cache_directory() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@dataclasses.dataclass(frozen=True)
class DeviceMesh:
    mesh: Mesh

    @classmethod
    def from_batch_size(cls, batch_size: int) -> Self:
        """Returns a mesh of all devices or, on one host, of the most that divide `batch_size`."""
        # Each host loads consecutive rows of a batch, so its devices must be adjacent in the mesh.
        devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
        count = max(size for size in range(1, len(devices) + 1) if batch_size % size == 0)
        if count < len(devices) and jax.process_count() > 1:
            raise InputError(
                f"train.batch_size is {batch_size}; expected a multiple of {len(devices)} devices."
            )
        return cls(Mesh(np.array(devices[:count]), ("batch",)))

    @functools.cached_property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    def jit(self, function: Callable, **options: Any) -> Wrapped:
        """Applies `jax.jit` with full-precision matmuls and, by default, replicated outputs."""
        options.setdefault("out_shardings", self.replicated)
        options.setdefault("compiler_options", get_compiler_options())
        return jax.jit(use_full_precision(function), **options)

    def replicate(self, tree: Any) -> Any:
        """Returns `tree` on every device. Host arrays are copied, so the result can be donated."""

        def replicate_leaf(leaf: Any) -> jax.Array:
            if isinstance(leaf, jax.Array) and leaf.sharding == self.replicated:
                return leaf
            array = np.array(leaf)
            return jax.make_array_from_callback(array.shape, self.replicated, array.__getitem__)

        return jax.tree.map(replicate_leaf, tree)

    def shard(self, local_batch: Any) -> Any:
        """Combines each host's `local_batch` into global arrays sharded along their first axis."""
        sharding = NamedSharding(self.mesh, PartitionSpec("batch"))
        return jax.make_array_from_process_local_data(sharding, local_batch)


def copy_to_host(tree: Any) -> Any:
    """Returns NumPy copies of replicated arrays, which stay valid after buffer donation."""
    return jax.tree.map(np.array, tree)


class FlagReducer:
    """Computes the logical OR of per-step flags over all hosts, without stalling the devices.

    Reading a collective's result blocks until the devices have run everything queued before it. On
    several hosts, each result is therefore read one step after it was submitted.
    """

    def __init__(self, devices: DeviceMesh) -> None:
        self._devices = devices
        self._reduce = jax.jit(lambda flags: flags.any(0), out_shardings=devices.replicated)
        self._pending: jax.Array | None = None

    def submit(self, flags: list[bool]) -> list[bool]:
        """Submits this host's `flags`, and returns the newest result that needs no waiting."""
        if jax.process_count() == 1:
            return flags
        local_flags = np.tile(flags, (jax.local_device_count(), 1))
        previous, self._pending = self._pending, self._reduce(self._devices.shard(local_flags))
        return [False] * len(flags) if previous is None else np.asarray(previous).tolist()

    def flush(self, flags: list[bool]) -> list[bool]:
        """Waits for the pending result and returns it, or `flags` if there is none."""
        pending, self._pending = self._pending, None
        return flags if pending is None else np.asarray(pending).tolist()
