"""Runs a saved model on new images or features."""

import dataclasses
import os
import string
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from sevjax.bayes.posteriors import Posterior
from sevjax.config.options import Experiment
from sevjax.core.heads import Head
from sevjax.data.augmentation import normalize_images
from sevjax.data.batches import count_batches, prefetch_batches
from sevjax.data.decoding import Split
from sevjax.data.images.files import classify_files, decode_image
from sevjax.data.images.pixels import MIN_WHITE_LEVEL
from sevjax.data.patients import (
    encode_known_patients,
    read_file_patient_codes,
    read_row_patient_ids,
)
from sevjax.data.sources.features import read_feature_file
from sevjax.errors import InputError
from sevjax.experiment.saved_model import SavedModel, build_network
from sevjax.files.names import natural_sort_key
from sevjax.files.validation import validate_features
from sevjax.models.network import HEAD_KERNEL, Network
from sevjax.policy.policy import Policy
from sevjax.prediction.predictive import PosteriorPredictive, sample_activation_maps
from sevjax.prediction.table import build_prediction_table
from sevjax.runtime.devices import DeviceMesh
from sevjax.runtime.sampling import Sampler, choose_batch_size
from sevjax.schemas.prediction import Prediction
from sevjax.tables.features import Features, read_features
from sevjax.tables.table import to_numpy

PathLike = str | os.PathLike[str]
# Files and directories, or an array from any library.
Inputs = PathLike | Iterable[Any]
_NO_IMAGES_MESSAGE = "No image is in `paths`. Pass image files, or directories that contain them."


class UnreadableImageWarning(UserWarning):
    """A file could not be decoded, and was excluded from the predictions."""


@dataclasses.dataclass(frozen=True)
class Predictor:
    """A saved model that stays compiled between calls. Any `policy` overrides the run's own."""

    experiment: Experiment
    saved_model: SavedModel
    network: Network
    batch_size: int | None
    policy: Policy | None = None
    _device_cache: dict[DeviceMesh, tuple[Sampler, Posterior]] = dataclasses.field(
        default_factory=dict, repr=False
    )

    @classmethod
    def load(cls, run_path: PathLike, experiment: Experiment, batch_size: int | None) -> Self:
        saved = SavedModel.load(run_path)
        network = build_network(experiment, saved.channel_count, saved.head.size, saved.model_specs)
        saved.verify_module(experiment, network, run_path)
        return cls(experiment=experiment, saved_model=saved, network=network, batch_size=batch_size)

    @property
    def head(self) -> Head:
        return self.saved_model.head

    def decode(self, file: PathLike) -> np.ndarray:
        """Returns the uint8 [S, S, C] image in `file`, at the model's size."""
        return decode_image(file, self.experiment.data.image_size, self.saved_model.channel_count)

    def predict(self, paths: Inputs, *, ids: Any = None, patients: Any = None) -> pd.DataFrame:
        """Returns the table of `sevjax.predict`, with one row for each readable image.

        Args:
          paths: Files and directories, or an array of N decoded images.
          ids: [N], for an array's column `path`. By default the row numbers.
          patients: [N] patient ids of an array, for the test for dataset shift.
        """
        if _is_array(paths):
            return self._predict_array(self._validate_array(paths), ids, patients)
        if ids is not None or patients is not None:
            raise InputError("`ids` and `patients` are for an array. Files provide their own.")
        skip_reasons = classify_files([paths] if isinstance(paths, str | os.PathLike) else paths)
        if not (files := [file for file, reason in skip_reasons.items() if not reason]):
            raise InputError(_NO_IMAGES_MESSAGE)
        errors: dict[Path, str] = {}

        def decode_or_zeros(file: Path) -> np.ndarray:
            try:
                return self.decode(file)
            except InputError as error:
                errors[file] = str(error)
                return np.zeros(self.network.image_shape, np.uint8)

        # One batch is decoded at a time, so that memory does not grow with the number of files.
        with ThreadPoolExecutor() as pool:
            prediction = self._predict(files, lambda batch: list(pool.map(decode_or_zeros, batch)))
        if rows := [row for row, file in enumerate(files) if file not in errors]:
            readable = [files[row] for row in rows]
            patients = read_file_patient_codes(readable, self.experiment.data)
            table = self._build_table(readable, prediction.take(np.array(rows)), patients)
        else:
            table = self._build_table(files, prediction, None).iloc[:0]
            table.attrs["shift"] = None
        table.attrs["unreadable"] = [errors[file] for file in files if file in errors]
        table.attrs["skipped"] = [f"{file}: {text}" for file, text in skip_reasons.items() if text]
        for message in table.attrs["unreadable"]:
            warnings.warn(message, UnreadableImageWarning, stacklevel=2)
        return table

    def features(self, paths: Inputs) -> np.ndarray:
        """Returns the head's float32 [N, C] inputs under the mean weights, for `sevjax.laplace`.

        Rows follow the order of `paths`, with a directory's files ordered as in `predict`. An
        unreadable file is an error, because a missing row would misalign the others.
        """
        with ThreadPoolExecutor() as pool:
            if _is_array(paths):
                items: Any = self._validate_array(paths)
                sampler, posterior, batches = self._prepare_batches(items)
            else:
                paths = [paths] if isinstance(paths, str | os.PathLike) else paths
                if not (items := [file for path in paths for file in _list_images(Path(path))]):
                    raise InputError(_NO_IMAGES_MESSAGE)
                sampler, posterior, batches = self._prepare_batches(
                    items, lambda batch: list(pool.map(self.decode, batch))
                )
            return sampler.extract_features(posterior.weights, batches)[: len(items)]

    def sample(self, images: np.ndarray) -> np.ndarray:
        """Returns [T, N, L] sampled probabilities for the uint8 [N, S, S, C] `images`."""
        images = self._validate_array(images)
        sampler, posterior, batches = self._prepare_batches(images)
        logits = list(sampler.sample_outputs(posterior, batches, self.experiment.inference.samples))
        return np.asarray(self.head.probabilities(jnp.concatenate(logits, 1)))[:, : len(images)]

    def maps(self, images: np.ndarray) -> np.ndarray | None:
        """Returns [T, N, H, W, L] class activation maps, or None without a pooled feature map."""
        images = self._validate_array(images)
        if not self.network.has_feature_map:
            return None
        sampler, posterior, batches = self._prepare_batches(images)
        sample_count = self.experiment.inference.samples
        maps = sample_activation_maps(sampler, posterior, self.head, batches, sample_count)
        return maps[:, : len(images)]

    def predict_split(self, split: Split) -> Prediction:
        """Predicts a split whose images were decoded at the model's size."""
        return self._predict(np.arange(len(split)), split.get_images)

    def _predict(self, items: Sequence | np.ndarray, load: Callable = np.asarray) -> Prediction:
        sampler, posterior, batches = self._prepare_batches(items, load)
        return PosteriorPredictive(
            sampler=sampler,
            posterior=posterior,
            head=self.head,
            sample_count=self.experiment.inference.samples,
            backbone_sample_count=self.saved_model.backbone_sample_count,
            ood_detector=self.saved_model.ood_detector,
        ).predict_batches(batches, len(items), "predict")

    def _build_table(
        self, ids: Iterable[object], prediction: Prediction, patients: np.ndarray | None
    ) -> pd.DataFrame:
        run_policy = self.saved_model.policy
        return build_prediction_table(ids, prediction, run_policy, self.policy, patients)

    def _predict_array(self, images: np.ndarray, ids: Any, patients: Any) -> pd.DataFrame:
        ids = np.arange(len(images)) if ids is None else _read_vector(ids, "ids", len(images))
        if patients is not None:
            patient_ids = pd.Series(_read_vector(patients, "patients", len(images)))
            patients = encode_known_patients(patient_ids.astype("str").fillna(""))
        table = self._build_table(ids, self._predict(images), patients)
        table.attrs |= {"unreadable": [], "skipped": []}
        return table

    def _validate_array(self, images: Any) -> np.ndarray:
        """Rejects input that the network would misread; values in [0, 1] would appear black."""
        shape = self.network.image_shape
        hint = "Build them with np.stack([run.decode(file) for file in files])."
        try:
            images = to_numpy(images)
        except ValueError as error:
            raise InputError(f"The images differ in shape. {hint}") from error
        if images.shape[1:] != tuple(shape) or not len(images):
            raise InputError(
                f"The images have the shape {list(images.shape)}, and this run takes "
                f"[N, {', '.join(map(str, shape))}], with N at least 1. {hint}"
            )
        if images.dtype == np.uint8:
            return images
        is_numeric = images.dtype.kind in "iuf"
        if not (is_numeric and images.min() >= 0 and MIN_WHITE_LEVEL <= images.max() <= 255):
            span = f" from {images.min():g} to {images.max():g}" if is_numeric else ""
            raise InputError(
                f"The images are {images.dtype}{span}, and this run takes uint8 intensities from 0 "
                f"to 255. {hint} For values in [0, 1], pass np.rint(255 * images).astype(np.uint8)."
            )
        return images

    def _prepare_batches(
        self, items: Sequence | np.ndarray, load: Callable = np.asarray
    ) -> tuple[Sampler, Posterior, Iterator[Array]]:
        """Returns a sampler and, on its devices, the posterior and the batches from `load`."""
        size = self.batch_size or self._choose_batch_size(len(items))
        devices, shape = DeviceMesh.from_batch_size(size), (size, *self.network.image_shape)
        if devices not in self._device_cache:
            detector = self.saved_model.ood_detector
            layers = tuple(detector.gaussians) if detector else (HEAD_KERNEL,)
            sampler = Sampler(
                network=self.network,
                devices=devices,
                seed=self.experiment.seed,
                recorded_layers=layers,
            )
            self._device_cache[devices] = sampler, devices.replicate(self.saved_model.posterior)

        def load_padded_batch(index: int) -> np.ndarray:
            return np.resize(load(items[index * size : (index + 1) * size]), shape)

        batches = prefetch_batches(load_padded_batch, 0, count_batches(len(items), size))
        return *self._device_cache[devices], map(normalize_images, map(devices.shard, batches))

    def _choose_batch_size(self, image_count: int) -> int:
        """Returns 1 for a few images and else a full batch, so that only two sizes ever compile."""
        full_size = choose_batch_size(self.network, jax.device_count())
        return full_size if image_count > full_size // 8 + 1 else 1


def _is_array(inputs: Inputs) -> bool:
    """Returns whether `inputs` is numeric. Paths may also come in a list, an array or a Series."""
    if isinstance(inputs, list | tuple):
        return bool(inputs) and not isinstance(inputs[0], str | os.PathLike)
    is_float = getattr(inputs, "dtype", None) in (np.float32, np.float64)
    return getattr(inputs, "ndim", 0) > 1 or is_float


def _read_vector(values: Any, parameter: str, length: int) -> np.ndarray:
    if (values := to_numpy(values)).shape != (length,):
        raise InputError(f"`{parameter}` has shape {list(values.shape)}, for {length:,} examples.")
    return values


def _list_images(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return [file for file, skip_reason in classify_files([path]).items() if not skip_reason]


class FeaturePredictor(Predictor):
    """Accepts npz or Parquet files, or [N, C] arrays, wherever a `Predictor` accepts images."""

    def decode(self, file: PathLike) -> np.ndarray:
        """Returns the [N, C] features in `file`."""
        return self._read_file(file)[0]

    def predict(self, paths: Inputs, *, ids: Any = None, patients: Any = None) -> pd.DataFrame:
        """Returns one row per example. `ids` and `patients` default to those in the files."""
        values, file_ids, file_patients = self._read_inputs(paths)
        ids = file_ids if ids is None else ids
        patients = file_patients if patients is None else patients
        return self._predict_array(self._validate_array(values), ids, patients)

    def features(self, paths: Inputs) -> np.ndarray:
        return super().features(self._read_inputs(paths)[0])

    def _read_inputs(self, inputs: Inputs) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """Returns the [N, C] features, their [N] ids, and their patients."""
        if _is_array(inputs):
            features = self._read_array(inputs)
            return features.values, features.get_ids(), None
        files = [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs)
        if not files:
            raise InputError("`paths` is empty. Pass an npz or Parquet file of features.")
        values, ids, patients = map(np.concatenate, zip(*map(self._read_file, files), strict=True))
        return values, ids, patients

    def _read_file(self, file: PathLike) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        contents, options = read_feature_file(Path(file).expanduser()), self.experiment.data
        values = validate_features(contents.values, str(file), self.saved_model.channel_count)
        patients = read_row_patient_ids(contents.frame, contents.ids, options)
        return values, contents.ids.to_numpy(object), patients.to_numpy(object)

    def _validate_array(self, images: Any) -> np.ndarray:
        return self._read_array(images).values[:, None, None]

    def _read_array(self, array: Any) -> Features:
        """Reads `array`, with numbered columns sorted numerically as in a Parquet file."""
        names = list(map(str, getattr(array, "columns", ())))
        is_numbered = len({name.rstrip(string.digits) for name in names}) == 1
        order = sorted(names, key=natural_sort_key) if is_numbered else ()
        return read_features(array, "features", self.saved_model.channel_count, order)
