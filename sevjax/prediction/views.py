"""Computes the samples and activation maps that per-image plots show."""

import numpy as np

from sevjax.prediction.predictor import Predictor
from sevjax.reporting.plots.explanations import Explanation


def build_explanations(model: Predictor, images: np.ndarray) -> list[Explanation]:
    """Returns one `Explanation` for each of the uint8 [N, S, S, C] `images`."""
    name, samples = model.experiment.inference.method, model.sample(images).swapaxes(0, 1)
    if (maps := model.maps(images)) is None:
        return [Explanation(name=name, samples=draws, maps=None, coverage=1.0) for draws in samples]
    architecture = model.experiment.model.architecture
    coverage = architecture.compute_map_coverage(images.shape[1], maps.shape[2])
    return [
        Explanation(name=name, samples=draws, maps=image_maps, coverage=coverage)
        for draws, image_maps in zip(samples, maps.swapaxes(0, 1), strict=True)
    ]
