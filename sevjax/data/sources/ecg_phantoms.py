"""Generates synthetic ECG-like signals and their features, for a demonstration without data.

A beat is a sum of Gaussian waves, and each finding changes the waves or their timing. Some changes
are smaller than the noise. The features are the responses of fixed random convolutional filters
(ROCKET; Dempster et al., 2020), which substitute for a trained model's embedding.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
from scipy import fft

from sevjax.data.options import DataOptions
from sevjax.data.records import Records
from sevjax.data.sources.features import build_feature_records, parse_feature_arrays
from sevjax.errors import InputError

# Each branch of the tree has at most one finding.
BRANCHES = (
    ("Atrial fibrillation", "Tachycardia", "Bradycardia"),
    ("First-degree block", "Bundle branch block"),
    ("ST elevation", "ST depression", "T-wave inversion"),
)
LABELS = tuple(label for branch in BRANCHES for label in branch)
NOTICE = (
    "These features are of synthetic signals, so the metrics say nothing about patients. "
    "To train on your own features, add --config.data.dir=FILE."
)
RECORDING_COUNT, PATIENT_COUNT, BRANCH_RATE = 3000, 2000, 0.3
DURATION_SECONDS, SAMPLE_RATE_HZ, FILTER_COUNT = 5, 100, 48

type _Value = np.ndarray | float


def read(options: DataOptions, group_by: Sequence[str] = ()) -> Records:
    if options.dir:
        raise InputError(
            f"data.dir is {options.dir}, but data.name=ecg_phantoms generates its signals. "
            "Set data.name=features for a file of features."
        )
    signals, truth, patients = _generate_signals()
    arrays = {
        "features": _compute_features(signals),
        "truth": truth,
        "labels": np.array(LABELS),
        "ids": np.array([f"ecg_{row:04d}" for row in range(len(signals))]),
        "patients": patients,
    }
    records = build_feature_records(parse_feature_arrays(arrays, "ecg_phantoms"), options, group_by)
    return dataclasses.replace(records, hierarchy="ecg_phantoms", notices=(NOTICE,))


def _generate_signals() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns float32 [N, T] single-lead signals, their [N, L] labels, and [N] patient ids."""
    rng = np.random.default_rng(0)
    patients = np.sort(np.arange(RECORDING_COUNT) % PATIENT_COUNT)
    branch_labels = []
    for branch in BRANCHES:
        probabilities = [*np.full(len(branch), BRANCH_RATE / len(branch)), 0]
        branch_labels.append(rng.multinomial(1, probabilities, RECORDING_COUNT)[:, :-1])
    truth = np.concatenate(branch_labels, axis=1)
    strengths = (truth * rng.uniform(0.1, 1, truth.shape)).T[..., None]
    fibrillation, tachycardia, bradycardia, av_block, bundle_block = strengths[:5]
    st_elevation, st_depression, t_inversion = strengths[5:]
    period_scale, r_amplitude, t_amplitude = rng.normal(1, 0.1, (3, PATIENT_COUNT, 1))[:, patients]

    times = np.arange(DURATION_SECONDS * SAMPLE_RATE_HZ) / SAMPLE_RATE_HZ
    period = 0.85 * period_scale * (1 - 0.45 * tachycardia + 0.6 * bradycardia)
    drift = np.cumsum(rng.normal(size=(RECORDING_COUNT, len(times))), axis=1)
    start_phase = rng.random((RECORDING_COUNT, 1))
    phase = times / period + start_phase + (0.001 + 0.02 * fibrillation) * drift
    beat_time = (phase % 1 - 0.45) * period

    def make_wave(amplitude: _Value, center: _Value, width: _Value) -> np.ndarray:
        return amplitude * np.exp(-np.square((beat_time - center) / width) / 2)

    signals = (
        make_wave(0.2 * (fibrillation == 0), -0.15 - 0.12 * av_block, 0.025)
        + make_wave(r_amplitude, 0, 0.012 + 0.02 * bundle_block)
        + make_wave(-0.25, 0.035 + 0.05 * bundle_block, 0.012)
        + make_wave(0.25 * (st_elevation - st_depression), 0.12, 0.05)
        + make_wave(0.3 * t_amplitude * (1 - 2 * t_inversion), 0.25, 0.045)
        + rng.normal(0, 0.08, beat_time.shape)
    )
    return signals.astype(np.float32), truth.astype(np.int8), patients


def _compute_features(signals: np.ndarray) -> np.ndarray:
    """Returns [N, 3 · FILTER_COUNT]: each filter response's maximum, minimum and rectified mean."""
    rng, length = np.random.default_rng(1), signals.shape[1]
    spectra, features = fft.rfft(signals), []
    for dilation in rng.integers(1, 10, FILTER_COUNT):
        taps, weights = np.zeros(length, np.float32), rng.normal(size=9)
        taps[: 9 * dilation : dilation] = weights - weights.mean()
        responses = fft.irfft(spectra * fft.rfft(taps))[:, 9 * dilation :]
        features += [responses.max(axis=1), responses.min(axis=1), responses.clip(0).mean(axis=1)]
    return np.stack(features, axis=1)
