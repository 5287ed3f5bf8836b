"""Evaluates the OOD scores, the batch-level shift test, and the error of nested Monte Carlo.

    python benchmarks/shift.py RUN_DIR... --children KERMANY/test --native DIR

Each run must be trained on ChestX-ray14, whose test split is the results' "home" condition.
`--children` holds Kermany's pediatric X-rays. `--native` holds NIH's original 1,024 px files, which
should not be flagged. It takes three minutes per run on two cores, and writes results/shift.json.
"""

import argparse
import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd

import sevjax
from sevjax.data.dataset import load_dataset
from sevjax.data.decoding import Split
from sevjax.data.images.files import find_images
from sevjax.evaluation.corruptions import (
    build_corruptions,
    collect_ood_scores,
    compute_detection_auroc,
)
from sevjax.evaluation.validation import fit_on_validation
from sevjax.files.storage import write_json
from sevjax.models.network import HEAD_KERNEL
from sevjax.models.ood import select_feature_layers
from sevjax.policy.ood_reference import OodReference
from sevjax.prediction.predictive import fit_predictive
from sevjax.prediction.table import detect_batch_shift
from sevjax.runtime.devices import DeviceMesh
from sevjax.runtime.environment import get_current_commit
from sevjax.runtime.sampling import Sampler

FLAG_RATE, SAMPLES, NOISE_LEVEL, CORRUPTED_IMAGE_COUNT = 0.05, 50, 0.05, 300
BATCH_SIZE, BATCH_COUNT = 50, 2000
# The reference for Monte Carlo errors: images per hospital, backbone samples and total samples.
COMPARED_IMAGES, REFERENCE_DRAWS, REFERENCE_SAMPLES = 24, 64, 4096
# Kermany's patient numbers restart for each type of pneumonia.
KERMANY_PATIENT_PATTERN = r"(person\d+_[a-z]+|.*IM-\d+)"


def read_image_directory(model, directory, patient_pattern):
    files = find_images([directory])
    names, rows = pd.Series([file.name for file in files]), np.arange(len(files))
    patients = names.str.extract(patient_pattern)[0].fillna(names).to_numpy()
    pixels = np.stack([model.decode(file) for file in files])
    unknown_targets = np.full((len(rows), 1), -1.0)
    return Split(
        names.to_numpy(), patients, unknown_targets, pd.DataFrame(index=rows), pixels, rows
    )


def sample_indices(split, count):
    return np.sort(np.random.default_rng(0).permutation(len(split))[:count])


def evaluate_ood_scores(prediction, in_distribution, validation, patients):
    """Returns each OOD score's AUROC against `in_distribution`, and its flag rate."""
    results = {"images": len(prediction.entropy)}
    for name, scores in collect_ood_scores(prediction).items():
        validation_scores = getattr(validation, name)
        reference = OodReference.from_scores(
            validation_scores, np.arange(len(validation_scores)), FLAG_RATE
        )
        p_values = reference.compute_p_values(scores)
        results[name] = {"flagged": float(np.mean(p_values <= FLAG_RATE))}
        if prediction is not in_distribution:
            results[name] |= compute_detection_auroc(
                getattr(in_distribution, name), scores, pd.factorize(patients)[0]
            )
    return results


def measure_shift_rates(policy, prediction, patients):
    """Returns the fraction of batches declared shifted, by sampling scheme and use of ids."""
    rng, patient_indices = np.random.default_rng(0), pd.factorize(patients)[0]
    schemes = {
        "random images": lambda: rng.permutation(len(patient_indices)),
        "whole patients": lambda: np.argsort(
            rng.permutation(patient_indices.max() + 1)[patient_indices]
        ),
    }
    rates = {}
    for scheme, shuffle in schemes.items():
        batches = [shuffle()[:BATCH_SIZE] for _ in range(BATCH_COUNT)]
        for has_ids in True, False:
            tests = [
                detect_batch_shift(
                    policy, prediction.take(rows), patient_indices[rows] if has_ids else None
                )
                for rows in batches
            ]
            name = f"{scheme}, {'with' if has_ids else 'without'} ids"
            rates[name] = float(np.mean([bool(test["shifted"]) for test in tests]))
    return rates | {"all at once": detect_batch_shift(policy, prediction, patient_indices)}


def measure_sampling_errors(predict, splits):
    """Returns the RMS errors against a reference with many backbone samples and another seed.

    Also returns the fraction of the variance that remains with the backbone fixed at its means.
    """
    image_sets = [
        split.get_images(sample_indices(split, COMPARED_IMAGES)) for split in splits.values()
    ]
    pixels, rows = np.concatenate(image_sets), np.arange(COMPARED_IMAGES * len(image_sets))
    combined = Split(
        rows, rows, np.full((len(rows), 1), -1.0), pd.DataFrame(index=rows), pixels, rows
    )
    reference_sampler = dataclasses.replace(predict.sampler, seed=predict.sampler.seed + 1)
    reference = dataclasses.replace(
        predict,
        sampler=reference_sampler,
        sample_count=REFERENCE_SAMPLES,
        backbone_sample_count=REFERENCE_DRAWS,
    )(combined, "reference")
    estimators = {
        "nested": predict,
        "plain": dataclasses.replace(predict, backbone_sample_count=None),
    }
    sigmas = {HEAD_KERNEL: predict.posterior.sigmas[HEAD_KERNEL]}
    head_only = {"posterior": predict.posterior.replace(sigmas=sigmas), "backbone_sample_count": 1}
    variances = dataclasses.replace(predict, **head_only)(combined, "head alone").epistemic
    errors = {
        name: {
            "head_alone_share": float(
                variances[split_rows].sum() / reference.epistemic[split_rows].sum()
            )
        }
        for name, split_rows in zip(splits, np.split(rows, len(image_sets)), strict=True)
    }
    for estimator, predictive in estimators.items():
        prediction = predictive(combined, estimator)
        for name, split_rows in zip(splits, np.split(rows, len(image_sets)), strict=True):
            actual, expected = prediction.take(split_rows), reference.take(split_rows)
            errors[name][estimator] = {
                "probability": compute_rms(actual.probabilities - expected.probabilities),
                "relative_variance": compute_rms(actual.epistemic / expected.epistemic - 1),
            }
    return errors


def compute_rms(values):
    return float(np.sqrt(np.mean(np.square(values))))


def evaluate_run(directory, arguments):
    model = sevjax.load_run(directory)
    experiment, network, saved_model = model.experiment, model.network, model.saved_model
    dataset = load_dataset(experiment.data)
    sampler = Sampler(
        network, DeviceMesh.from_batch_size(1), experiment.seed, select_feature_layers(network)
    )
    # Refit as training does, because a run does not store the last layer's Gaussian.
    predict, pilot = fit_predictive(sampler, saved_model.posterior, model.head, SAMPLES, dataset)
    validation, test = predict(dataset.validation, "validation"), dataset.test
    policy = fit_on_validation(
        saved_model.policy, validation, dataset.validation, experiment.evaluation
    )

    in_distribution = predict(test, "test")
    children = read_image_directory(model, arguments.children, KERMANY_PATIENT_PATTERN)
    corruption_subset = test.take(sample_indices(test, CORRUPTED_IMAGE_COUNT))
    ood_conditions = {
        "children": (children, None),
        **{
            name: (corruption_subset, corruption)
            for name, corruption in build_corruptions([NOISE_LEVEL]).items()
        },
        "native": (read_image_directory(model, arguments.native, r"(\d{8})_"), None),
    }
    predictions = {
        name: predict(split, name, corruption)
        for name, (split, corruption) in ood_conditions.items()
    }
    conditions = {
        "home": evaluate_ood_scores(in_distribution, in_distribution, validation, test.patients)
    } | {
        name: evaluate_ood_scores(
            predictions[name], in_distribution, validation, np.append(test.patients, split.patients)
        )
        for name, (split, _) in ood_conditions.items()
    }
    results = {
        "model": experiment.model.name,
        "image_size": experiment.data.image_size,
        "epochs": experiment.train.epochs,
        "method": experiment.inference.method,
        "depths": sampler.recorded_layers,
        "conditions": conditions,
        "batches_declared_shifted": {
            "home": measure_shift_rates(policy, in_distribution, test.patients),
            "children": measure_shift_rates(policy, predictions["children"], children.patients),
        },
    }
    if (pilot.backbone_draws or 0) > 1:
        errors = measure_sampling_errors(predict, {"home": test, "children": children})
        results["sampling"] = pilot.to_json() | {"samples": SAMPLES, "errors": errors}
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN_DIR")
    parser.add_argument("--children", type=Path, required=True)
    parser.add_argument("--native", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("results/shift.json"))
    arguments = parser.parse_args()
    results = {
        "commit": get_current_commit(),
        "share": FLAG_RATE,
        "batch": BATCH_SIZE,
        "batches": BATCH_COUNT,
    }
    networks = []
    for directory in arguments.runs:
        networks.append(evaluate_run(directory, arguments))
        write_json(arguments.out, results | {"networks": networks})
        print(f"Measured {directory}.", flush=True)


if __name__ == "__main__":
    main()
