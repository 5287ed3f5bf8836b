"""Batch iterators on Grain. Each element is a whole batch, gathered from the memory map."""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from sevjax.data.decoding import Split
from sevjax.data.records import UNKNOWN
from sevjax.errors import InputError

type Batch = dict[str, np.ndarray]
MAX_STEPS = 2**62
READ_THREAD_COUNT, PREFETCH_BUFFER_SIZE = 2, 4


def count_batches(example_count: int, batch_size: int) -> int:
    return -(-example_count // batch_size)


def iterate_training_batches(
    split: Split,
    batch_size: int,
    seed: int,
    start_step: int,
    process_index: int = 0,
    process_count: int = 1,
) -> Iterator[Batch]:
    """Yields this process's shard of batches `start_step`, `start_step + 1`, … indefinitely.

    Batch t depends only on `seed` and t, so a run can resume from any step on any number of hosts.
    An epoch covers every example, and its last batch is filled with the epoch's first examples.

    Returns:
      Batches of uint8 [B, S, S, C] `image` and float32 [B, L] `target`; B is the shard size.
    """
    shard = _get_shard_indices(batch_size, process_index, process_count)
    steps_per_epoch = count_batches(len(split), batch_size)

    @functools.lru_cache(maxsize=2)
    def get_permutation(epoch: int) -> np.ndarray:
        return np.random.default_rng([seed, epoch]).permutation(len(split))

    def load_batch(step: int) -> Batch:
        epoch, position = divmod(step, steps_per_epoch)
        indices = get_permutation(epoch).take(position * batch_size + shard, mode="wrap")
        return {"image": split.get_images(indices), "target": split.targets[indices]}

    return prefetch_batches(load_batch, start_step, MAX_STEPS)


def iterate_evaluation_batches(
    split: Split, batch_size: int, process_index: int = 0, process_count: int = 1
) -> Iterator[Batch]:
    """Yields this process's shard of each batch of `split`, in order.

    The last batch is padded by repeating the last image with unknown targets, so the first
    `len(split)` rows of the concatenated batches hold each example exactly once.
    """
    shard = _get_shard_indices(batch_size, process_index, process_count)

    def load_batch(step: int) -> Batch:
        positions = step * batch_size + shard
        indices = np.minimum(positions, len(split) - 1)
        targets = split.targets[indices]
        targets[positions >= len(split)] = UNKNOWN
        return {"image": split.get_images(indices), "target": targets}

    return prefetch_batches(load_batch, 0, count_batches(len(split), batch_size))


def _get_shard_indices(batch_size: int, process_index: int, process_count: int) -> np.ndarray:
    """Returns the indices within a global batch that one process loads."""
    if batch_size < 1 or batch_size % process_count:
        raise InputError(
            f"The batch size is {batch_size}; it must be a positive multiple of the number of "
            f"processes, {process_count}."
        )
    return np.arange(batch_size).reshape(process_count, -1)[process_index]


def prefetch_batches[T](load: Callable[[int], T], start: int, stop: int) -> Iterator[T]:
    """Yields `load(start)` to `load(stop - 1)`, computed ahead in background threads."""
    if stop - start == 1:
        return map(load, [start])
    import grain  # Imports Orbax, which a single-batch prediction should not wait for.

    options = grain.ReadOptions(READ_THREAD_COUNT, PREFETCH_BUFFER_SIZE)
    return iter(grain.MapDataset.range(start, stop).map(load).to_iter_dataset(options))
