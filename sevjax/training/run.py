"""Runs one experiment, from loading its data to writing its run directory."""

import contextlib
import functools
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import numpy as np

from sevjax.bayes.posteriors import Posterior
from sevjax.config.options import Experiment
from sevjax.config.user_code import compute_source_checksums
from sevjax.data.dataset import reload_dataset
from sevjax.data.decoding import Split
from sevjax.evaluation.assessment import assess_model, write_assessment
from sevjax.evaluation.corruptions import read_ood_split
from sevjax.evaluation.localization import evaluate_localization
from sevjax.experiment import run_lock
from sevjax.experiment.checksums import compute_image_checksum
from sevjax.experiment.leakage import list_source_runs, write_leakage_record
from sevjax.experiment.probes import probe_inference, probe_training
from sevjax.experiment.redaction import redact_config
from sevjax.experiment.run_directory import RunDirectory
from sevjax.experiment.saved_model import SavedModel
from sevjax.files.output_records import OutputRecords
from sevjax.files.storage import read_versioned_json, write_json
from sevjax.prediction.predictive import fit_predictive, sample_activation_maps
from sevjax.runtime.environment import describe_environment
from sevjax.runtime.hosts import is_primary, start_backend, synchronize_hosts, validate_identical
from sevjax.schemas.report import Localization, Report, RunSections
from sevjax.training.context import TrainContext
from sevjax.training.methods import InferenceResult, run_inference

logger = logging.getLogger(__name__)


def run(experiment: Experiment, workdir: str | os.PathLike[str]) -> Report:
    """Trains and evaluates `experiment`, resuming from a checkpoint if `workdir` has one.

    Args:
      experiment: The validated config, as returned by `sevjax.config.resolve`.
      workdir: The run directory.

    Returns:
      The report, which is empty on every host except the primary one.
    """
    workdir = Path(workdir)
    run_directory = RunDirectory(workdir)
    # Both read a custom module's source file, which may be edited during the run.
    config, model = experiment.to_json(), experiment.model
    checksums = compute_source_checksums(model) if model.custom_parts else None
    start_backend()
    with synchronize_hosts("loading the data"):
        options = experiment.evaluation
        is_resumed = run_directory.is_started and run_directory.has_work
        stored_data = run_directory.read_identity()["data"] if is_resumed else {}
        dataset = reload_dataset(experiment.data, stored_data, options.group_by, options.unit)
        context = TrainContext.from_experiment(experiment, dataset, workdir)
        data_identity, network = _identify_data(context), context.network
        ood_split = read_ood_split(options, network.image_shape, len(dataset.labels))
        module = checksums and run_lock.ModuleIdentity(probe_training(network), checksums)
    validate_identical("data", data_identity)
    lock = run_lock.lock_run_directory(workdir, config, data_identity, module, network.precision)
    with _lock_on_primary(lock) as finished, synchronize_hosts("training"):
        if finished:
            logger.info("%s is finished already.", run_directory)
            stored = read_versioned_json(run_directory.report_file) if is_primary() else {}
            return cast(Report, stored)
        if run_directory.is_finished:
            logger.info("Extending %s to %d epochs.", run_directory, experiment.train.epochs)
        _log_run_summary(context)
        if is_primary():
            source_runs = list_source_runs(config)
            write_leakage_record(workdir, context.dataset, source_runs, context.calibration)
        report = _write_results(context, run_inference(context), ood_split, config)
        if is_primary():
            from sevjax.reporting.page import write_html  # Matplotlib is slow to import.

            page = run_directory.page_file
            write_html(page, report)
            OutputRecords().add_record(page, page, {"train"})  # Lets `sevjax report` detect edits.
            # The report is written last, because it marks the run as finished.
            write_json(run_directory.report_file, report, private=True)
    return report


@contextlib.contextmanager
def _lock_on_primary(lock: contextlib.AbstractContextManager[bool]) -> Iterator[bool]:
    """Enters `lock` on the primary host, and yields on every host whether the run is finished."""
    with contextlib.ExitStack() as stack:
        with synchronize_hosts("opening the run directory") as finished:
            if is_primary():
                finished.append(stack.enter_context(lock))
        yield finished[0]


def _identify_data(context: TrainContext) -> dict[str, Any]:
    dataset, policy = context.dataset, context.base_policy
    # The absence of this key marks a run that keeps the earlier decision rules when it resumes.
    normal_labels = {"normal_labels": list(policy.normal_labels)} if policy.asymmetric_costs else {}
    return {
        **normal_labels,
        "fingerprint": dataset.fingerprint,
        "duplicates": dataset.duplicate_count,
        "sizes": {name: len(split) for name, split in dataset.splits.items()},
        "hierarchy": context.head.hierarchy.replace_normal_labels(None).to_json(),
        "pixels": dataset.compute_pixel_checksum(),
        "costs": context.head.to_json()["cost_matrix"],
        "test_pixels": compute_image_checksum(dataset.test),
    }


def _log_run_summary(context: TrainContext) -> None:
    description = context.dataset.build_summary()
    experiment, devices = context.experiment, context.sampler.devices.mesh.devices
    sizes = ", ".join(f"{count:,} {name}" for name, count in description["sizes"].items())
    examples = f"images at {experiment.data.image_size} px"
    if experiment.data.has_features:
        examples = f"examples of {description['channels']:,} features"
    if description["notice"]:
        logger.warning(description["notice"])
    logger.info(
        f"{context.model_name} ({experiment.inference.method}) on {description['name']}: {sizes} "
        f"{examples}, on {len(devices)} × {devices[0].device_kind}."
        f"\nRun directory: {context.run_directory}"
    )


def _write_results(
    context: TrainContext, result: InferenceResult, ood_split: Split | None, config: dict[str, Any]
) -> Report:
    """Predicts on all hosts. The primary host also scores and writes the tables and the model."""
    experiment, dataset, head = context.experiment, context.dataset, context.head
    options, posterior = experiment.evaluation, result.posterior
    samples = posterior.get_sample_count(experiment.inference.samples)
    predict, pilot = fit_predictive(context.sampler, posterior, head, samples, dataset)
    policy, calibration = context.base_policy, context.calibration
    assessment = assess_model(predict, dataset, policy, options, ood_split, calibration)
    localization: RunSections = {}
    if options.localise:
        localization["localisation"] = _score_localization(context, posterior)
    if not is_primary():
        return cast(Report, {})

    run_lock.invalidate_results(context.run_directory.path, config)
    report = write_assessment(context.run_directory.path, dataset, assessment)
    is_custom = bool(experiment.model.custom_parts)
    probe = probe_inference(context.network, posterior.weights) if is_custom else None
    SavedModel(
        posterior=posterior,
        head=head,
        channel_count=dataset.channels,
        policy=assessment.policy,
        probe=probe,
        model_specs=context.model_specs,
        backbone_sample_count=predict.backbone_sample_count,
        ood_detector=predict.ood_detector,
    ).save(context.run_directory.path, dataset.fingerprint)
    return {
        **report,
        **localization,
        "model": context.model_name,
        "pretrained": experiment.model.pretrained,
        "loss": head.name,
        "seed": experiment.seed,
        "settings": redact_config(config),
        "inference": {"method": experiment.inference.method, "samples": samples}
        | pilot.to_json()
        | result.details,
        **_describe_training(context, result),
        "environment": describe_environment() | {"precision": context.network.precision},
    }


def _score_localization(context: TrainContext, posterior: Posterior) -> Localization | None:
    experiment, dataset, sampler = context.experiment, context.dataset, context.sampler
    if not context.network.has_feature_map:
        return None

    def compute_mean_maps(split: Split) -> np.ndarray:
        images, samples = sampler.load_batches(split), experiment.inference.samples
        maps = sample_activation_maps(sampler, posterior, context.head, images, samples)
        return maps.mean(axis=0)

    architecture, size = experiment.model.architecture, experiment.data.image_size
    coverage = functools.partial(architecture.compute_map_coverage, size)
    test_split, boxes = dataset.test, dataset.boxes
    return evaluate_localization(compute_mean_maps, test_split, boxes, dataset.labels, coverage)


def _describe_training(context: TrainContext, result: InferenceResult) -> RunSections:
    phases = result.phases
    steps = sum(phase.step - phase.untimed_steps for phase in phases)
    images = steps * context.experiment.train.batch_size
    seconds = sum(phase.train_seconds for phase in phases)
    return {
        "history": [entry for phase in phases for entry in phase.history],
        "kept_epochs": [phase.history[phase.best_epoch - 1] for phase in phases],
        "timing": {
            "train_images_per_second": images / seconds if phases else None,
            "train_seconds": seconds,
            "compile_seconds": sum(phase.compile_seconds for phase in phases),
        },
    }
