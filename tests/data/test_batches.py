import itertools

import chex
import jax
import numpy as np
import pytest

from sevjax.data.augmentation import augment_images, normalize_images
from sevjax.data.batches import iterate_evaluation_batches, iterate_training_batches


@pytest.fixture
def split(write_source, load_source):
    """Returns 24 images whose gray level is five times their index."""
    return load_source("chestmnist", write_source("chestmnist")).train


def decode_indices(batches, count=None):
    return np.array([batch["image"][:, 0, 0, 0] // 5 for batch in itertools.islice(batches, count)])


@pytest.mark.parametrize("batch_size", [4, 10, 50])
def test_each_epoch_covers_every_image_in_full_batches(split, batch_size):
    steps = -(-24 // batch_size)
    epochs = decode_indices(iterate_training_batches(split, batch_size, 0, 0), 2 * steps).reshape(
        2, -1
    )
    assert epochs.shape == (2, steps * batch_size)
    assert all(sorted(epoch[:24]) == list(range(24)) for epoch in epochs)
    assert (epochs[0] != epochs[1]).any()


def test_batch_depends_only_on_seed_and_step(split):
    expected = decode_indices(iterate_training_batches(split, 10, 3, 0), 9)
    hosts = [
        decode_indices(iterate_training_batches(split, 10, 3, 4, host, 2), 5) for host in range(2)
    ]
    np.testing.assert_array_equal(np.hstack(hosts), expected[4:])
    assert (decode_indices(iterate_training_batches(split, 10, 4, 0), 9) != expected).any()
    np.testing.assert_array_equal(
        next(iterate_training_batches(split, 10, 3, 0))["target"], split.targets[expected[0]]
    )


@pytest.mark.parametrize(("batch_size", "hosts"), [(1, 1), (8, 2), (10, 2), (7, 1), (64, 4)])
def test_evaluation_batches_hold_each_image_once(split, batch_size, hosts):
    shards = [
        list(iterate_evaluation_batches(split, batch_size, host, hosts)) for host in range(hosts)
    ]
    assert np.hstack(list(map(decode_indices, shards))).ravel()[:24].tolist() == list(range(24))
    targets = np.concatenate(
        [batch["target"] for step in zip(*shards, strict=True) for batch in step]
    )
    np.testing.assert_array_equal(targets[:24], split.targets)
    assert len(targets) == -(-24 // batch_size) * batch_size
    assert (targets[24:] == -1).all()


def test_take_keeps_fields_aligned(split):
    subset = split.take([7, 3, 9]).take(np.array([False, True, True]))
    assert subset.ids.tolist() == ["train_00003", "train_00009"]
    assert subset.get_images([1, 0])[:, 0, 0, 0].tolist() == [45, 15]
    assert len(split.take([])) == 0


class AugmentTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_strength_zero_changes_nothing(self):
        images = normalize_images(np.random.default_rng(0).integers(256, size=(2, 9, 12, 3)))
        np.testing.assert_array_equal(
            self.variant(augment_images)(jax.random.key(0), images, 0.0), images
        )


def test_augmentation_is_bounded_similarity_without_reflection():
    # Each pixel holds its own coordinates, so the output shows the map that was applied.
    axis = np.linspace(-1, 1, 33, dtype=np.float32)
    images = np.tile(np.dstack(np.meshgrid(axis, axis, indexing="ij")), (256, 1, 1, 1))
    warped = np.asarray(jax.jit(augment_images)(jax.random.key(0), images, 1.0))
    center = warped[:, 16, 16]
    down, right = 2 * (warped[:, 24, 16] - center), 2 * (warped[:, 16, 24] - center)
    np.testing.assert_allclose(right, np.stack([-down[:, 1], down[:, 0]], axis=1), atol=1e-5)
    assert 9.5 < np.abs(np.degrees(np.arctan2(down[:, 1], down[:, 0]))).max() <= 10.001
    assert 0.09 < np.abs(np.log(np.hypot(*down.T))).max() <= np.log(1.1001)
    assert 0.045 < np.abs(center / 2).max() <= 0.05 * 33 / 32


def test_uint8_levels_map_to_unit_range():
    np.testing.assert_allclose(normalize_images(np.uint8([0, 51, 255])), [-1, -0.6, 1], rtol=1e-6)
