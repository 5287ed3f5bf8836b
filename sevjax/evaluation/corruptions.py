"""Evaluates accuracy and out-of-distribution (OOD) detection on corrupted and OOD images."""

import functools
from collections.abc import Iterable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from sevjax.config.options import EvaluationOptions
from sevjax.data.decoding import Split
from sevjax.data.filesystem import walk_files
from sevjax.data.images.files import decode_image, find_images, is_image
from sevjax.data.images.idx import read_idx_images
from sevjax.evaluation.validation import build_array_split
from sevjax.metrics.bootstrap import estimate_auroc, map_statistics, to_number
from sevjax.metrics.classification import RuleMetrics
from sevjax.metrics.outcomes import evaluate_policy
from sevjax.policy.policy import Policy
from sevjax.prediction.predictive import Corruption, PredictFn
from sevjax.prediction.table import get_ood_scores
from sevjax.schemas.examples import Examples
from sevjax.schemas.prediction import Prediction
from sevjax.schemas.report import ConditionMetrics, Detection, Uncertainty

# The fields of a prediction that should increase on OOD input. The OOD flag uses the first.
OOD_SCORE_NAMES = ("feature_distance", "last_layer_distance", "mutual_information", "entropy")


@jax.jit
def add_noise(images: Array, start_index: int, level: float) -> Array:
    """Adds Gaussian noise and clips to [-1, 1]. An image's noise depends only on its index."""
    indices = start_index + jnp.arange(len(images))
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(0), indices)
    noise = jax.vmap(lambda key: jax.random.normal(key, images.shape[1:]))(keys)
    return jnp.clip(images + level * noise, -1, 1)


@jax.jit
def _blur_images(images: Array, start_index: int) -> Array:
    """Downsamples the images by a factor of four, and upsamples them again."""
    count, height, width, channel_count = images.shape
    shape = count, max(height // 4, 1), max(width // 4, 1), channel_count
    return jax.image.resize(jax.image.resize(images, shape, "linear"), images.shape, "linear")


def build_corruptions(noise_levels: Iterable[float]) -> dict[str, Corruption]:
    """Returns each corruption under its name in a report."""
    return {
        **{f"noise_{level:g}": functools.partial(add_noise, level=level) for level in noise_levels},
        "blurred": _blur_images,
        "inverted": lambda images, _: -images,
        "upside_down": lambda images, _: jnp.flip(images, (1, 2)),
    }


def read_ood_split(
    options: EvaluationOptions, image_shape: tuple[int, int, int], label_count: int
) -> Split | None:
    """Returns the OOD images in `evaluation.foreign_dir`, with every label unknown."""
    size, _, channel_count = image_shape
    if not (options.foreign_dir and options.unfamiliar_images):
        return None
    path, max_count = Path(options.foreign_dir), options.unfamiliar_images
    if path.is_dir() and any(map(is_image, walk_files(path))):
        files = find_images([path])
        # Evenly spaced, because the first files may all be of one class or a few patients.
        indices = np.linspace(0, len(files) - 1, min(max_count, len(files)), dtype=int)
        pixels = np.stack([decode_image(files[index], size, channel_count) for index in indices])
    else:
        pixels = read_idx_images(path, size, channel_count, max_count)
    unknown = np.full((len(pixels), label_count), -1)
    return build_array_split(unknown, np.arange(len(pixels)), pixels)


def evaluate_corruptions(
    predict: PredictFn,
    split: Split,
    clean: Prediction,
    policy: Policy,
    options: EvaluationOptions,
    ood_split: Split | None = None,
) -> dict[str, ConditionMetrics]:
    """Returns each condition's accuracy, uncertainty and detection AUROC against clean images.

    Args:
      predict: The model.
      split: The images, of which `options.unfamiliar_images` are corrupted.
      clean: The prediction for the uncorrupted `split`.
      policy: Makes the decisions and sets the costs, as in the report.
      options: The number of images and the noise levels.
      ood_split: Images from another distribution.
    """
    rows = np.sort(np.random.default_rng(0).permutation(len(split))[: options.unfamiliar_images])
    split, clean = split.take(rows), clean.take(rows)
    patients = pd.factorize(split.patients)[0]

    conditions = {"clean": _compute_accuracy(clean, split, policy) | _measure_ood(clean, policy)}
    for name, corruption in build_corruptions(options.noise_levels).items():
        prediction = predict(split, name, corruption)
        ood_metrics = _measure_ood(prediction, policy, clean, np.tile(patients, 2))
        conditions[name] = _compute_accuracy(prediction, split, policy) | ood_metrics
    if ood_split is not None:
        all_patients = np.append(patients, len(patients) + np.arange(len(ood_split)))
        prediction = predict(ood_split, "foreign")
        conditions["foreign"] = _measure_ood(prediction, policy, clean, all_patients)
    return conditions


def _compute_accuracy(prediction: Prediction, split: Split, policy: Policy) -> ConditionMetrics:
    """Returns the metrics of the second paper's Table 1, whose F-scores threshold at p > 0.5."""
    if (split.truth < 0).all():
        return {}
    examples = Examples(
        ids=pd.Series(split.ids),
        patient_ids=None,
        probabilities=prediction.probabilities.astype(np.float64),
        truth=split.truth,
        hierarchy=policy.hierarchy,
        multi_label=policy.multi_label,
        node_marginals=dict(enumerate(policy.recalibrate(prediction.node_marginals).T)),
        metadata=pd.DataFrame(),
        notes=[],
    )
    estimates = RuleMetrics(evaluate_policy(examples, policy)).point_estimates
    baseline = estimates["rules"]["threshold" if policy.multi_label else "argmax"]
    values = {key: baseline[key] for key in ("accuracy", "micro_f1", "micro_f2") if key in baseline}
    values["auroc"] = estimates["auroc"]["macro"]
    values["severity"] = estimates["rules"][policy.name]["severity"]
    return map_statistics(to_number, values)


def compute_mean_uncertainty(prediction: Prediction) -> Uncertainty:
    return {
        "aleatoric": float(prediction.aleatoric.mean()),
        "epistemic": float(prediction.epistemic.mean()),
        "mutual_information": float(prediction.mutual_information.mean()),
    }


def collect_ood_scores(prediction: Prediction) -> dict[str, np.ndarray]:
    """Returns each of `OOD_SCORE_NAMES` that the model computes."""
    scores = {name: getattr(prediction, name) for name in OOD_SCORE_NAMES}
    if not prediction.is_sampled:
        del scores["mutual_information"]
    return {name: values for name, values in scores.items() if values is not None}


def _measure_ood(
    prediction: Prediction,
    policy: Policy,
    clean: Prediction | None = None,
    patients: np.ndarray | None = None,
) -> ConditionMetrics:
    """Returns the mean uncertainty, the OOD flag's rate, and each score's AUROC against `clean`."""
    metrics: ConditionMetrics = {"examples": len(prediction.entropy)}
    if prediction.is_sampled:
        metrics = {**metrics, **compute_mean_uncertainty(prediction)}
    if (threshold := policy.unfamiliar_above) is not None:
        metrics["flagged"] = float(np.mean(get_ood_scores(policy, prediction) > threshold))
    if clean is not None:
        metrics["detection"] = {
            name: compute_detection_auroc(getattr(clean, name), scores, patients)
            for name, scores in collect_ood_scores(prediction).items()
        }
    return metrics


def compute_detection_auroc(
    clean_scores: np.ndarray, ood_scores: np.ndarray, patients: np.ndarray | None = None
) -> Detection:
    """Returns the AUROC of scores that should be higher on OOD input, and its 95% interval.

    `patients` indexes the patient of each clean image, then each OOD image. By default all differ.
    """
    scores = np.concatenate([clean_scores, ood_scores])
    rows = np.arange(len(scores))
    patients = rows if patients is None else patients
    auroc = estimate_auroc(scores, rows >= len(clean_scores), patients)
    return {"auroc": auroc.value, "interval": auroc.compute_interval()}
