"""The posterior predictive: a function from a split to predictions, which evaluation calls."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Protocol

import jax
import numpy as np
from jax import Array

from sevjax.bayes.posteriors import Posterior
from sevjax.core.heads import Head
from sevjax.data.dataset import Dataset
from sevjax.data.decoding import Split
from sevjax.models.network import compute_activation_maps
from sevjax.models.ood import MahalanobisDetector
from sevjax.runtime.hosts import make_progress_bar
from sevjax.runtime.nested_monte_carlo import GaussianHead, PilotResult, choose_backbone_draws
from sevjax.runtime.sampling import ForwardFn, SampleOutputs, Sampler, summarize_samples
from sevjax.schemas.prediction import Prediction

# Takes a batch of images and the index of its first image in the split.
type Corruption = Callable[[Array, int], Array]
# The number of training images that the out-of-distribution (OOD) detector is fitted on.
MAX_OOD_FIT_IMAGES = 2048


class PredictFn(Protocol):
    def __call__(self, split: Split, name: str, corruption: Corruption | None = None) -> Prediction:
        """Predicts `split` after any `corruption`, with a progress bar labeled `name`."""


@dataclasses.dataclass(frozen=True)
class PosteriorPredictive:
    """The `PredictFn` of a posterior.

    Attributes:
      sampler: Runs the network, and records the layer features that the OOD detector needs.
      posterior: On the host or on the devices.
      head: Converts logits to probabilities.
      sample_count: The plain Monte Carlo samples, whose error nested Monte Carlo must not exceed.
      backbone_sample_count: The backbone samples of nested Monte Carlo, or None to disable it.
      ood_detector: The OOD detector, or None if the run stored none.
    """

    sampler: Sampler
    posterior: Posterior
    head: Head
    sample_count: int
    backbone_sample_count: int | None = None
    ood_detector: MahalanobisDetector | None = None

    def __call__(self, split: Split, name: str, corruption: Corruption | None = None) -> Prediction:
        batches = self.sampler.load_batches(split)
        if corruption is not None:
            batches = map(corruption, batches, itertools.count(0, self.sampler.batch_size))
        return self.predict_batches(batches, len(split), name)

    def predict_batches(
        self, batches: Iterable[Array], image_count: int, name: str = ""
    ) -> Prediction:
        """Predicts the first `image_count` rows of `batches`; the rest are padding.

        With a `name`, a progress bar appears after three seconds.
        """
        is_nested = bool(self.backbone_sample_count)
        gaussian = GaussianHead.from_posterior(self.posterior) if is_nested else None
        draw_count, predictions = self.backbone_sample_count or self.sample_count, []
        with make_progress_bar(name, image_count, delay=3, smoothing=0) as bar:
            for samples in self.sampler.run_samples(
                self.posterior, batches, draw_count, keep_all_features=gaussian is not None
            ):
                predictions.append(self._summarize_batch(samples, gaussian))
                bar.update(min(samples.outputs.shape[1], image_count - bar.n))
        return _concatenate_trees(predictions).take(slice(image_count))

    def _summarize_batch(self, samples: SampleOutputs, gaussian: GaussianHead | None) -> Prediction:
        if gaussian is None:
            prediction = jax.device_get(summarize_samples(self.head, samples.outputs))
        else:
            chunks = gaussian.predict(self.head, samples.features, self.sample_count)
            prediction = _concatenate_trees(chunks)
        if self.ood_detector is None:
            return prediction
        return prediction.replace(
            feature_distance=self.ood_detector.compute_ood_scores(samples.layer_features),
            last_layer_distance=self.ood_detector.compute_last_layer_scores(samples.layer_features),
        )


def fit_predictive(
    sampler: Sampler, posterior: Posterior, head: Head, sample_count: int, dataset: Dataset
) -> tuple[PosteriorPredictive, PilotResult]:
    """Fits the OOD detector on training images, and selects the estimator on validation images."""
    train, count = dataset.train, min(len(dataset.train), MAX_OOD_FIT_IMAGES)
    images = sampler.load_batches(train.take(np.linspace(0, len(train) - 1, count, dtype=int)))
    outputs = sampler.run_samples(posterior, images, samples=1)
    features = _concatenate_trees([batch.layer_features for batch in outputs])
    detector = MahalanobisDetector.fit(jax.tree.map(lambda rows: rows[:count], features))
    pilot = choose_backbone_draws(sampler, posterior, head, dataset.validation, sample_count)
    predictive = PosteriorPredictive(
        sampler=sampler,
        posterior=posterior,
        head=head,
        sample_count=sample_count,
        backbone_sample_count=pilot.backbone_draws,
        ood_detector=detector,
    )
    return predictive, pilot


def _concatenate_trees[Tree](trees: list[Tree]) -> Tree:
    return jax.tree.map(lambda *batches: np.concatenate(batches), *trees)


@functools.cache
def _get_map_function(head: Head) -> ForwardFn:
    """Returns the same function object for equal heads, so that it compiles once."""
    return functools.partial(compute_activation_maps, head=head)


def sample_activation_maps(
    sampler: Sampler, posterior: Posterior, head: Head, batches: Iterable[Array], sample_count: int
) -> np.ndarray:
    """Returns [T, N, H, W, L] class activation maps, including those of padding rows."""
    maps = sampler.sample_outputs(posterior, batches, sample_count, _get_map_function(head))
    return np.concatenate(list(maps), axis=1)
