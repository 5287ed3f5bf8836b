"""The objects that all parts of a training run share."""

import dataclasses
from pathlib import Path
from typing import Self

from sevjax.config.options import Experiment
from sevjax.core.heads import make_head
from sevjax.data.batches import count_batches
from sevjax.data.dataset import Dataset, hold_out_calibration_split
from sevjax.data.decoding import Split
from sevjax.errors import InputError
from sevjax.evaluation.validation import validate_calibration_split
from sevjax.experiment.policies import attach_costs, build_base_policy, validate_grade_order
from sevjax.experiment.run_directory import RunDirectory
from sevjax.experiment.saved_model import build_network, plan_model_specs
from sevjax.files.migrations import downgrade_policy
from sevjax.files.names import IMAGE
from sevjax.models.spec import ModelSpec
from sevjax.policy.policy import Policy
from sevjax.runtime.devices import DeviceMesh
from sevjax.runtime.sampling import Sampler
from sevjax.tables.hierarchies import load_hierarchy
from sevjax.training.steps import StepContext


@dataclasses.dataclass(frozen=True)
class TrainContext(StepContext):
    """Adds a run's data, sampler, directory, costs and calibration split to `StepContext`."""

    dataset: Dataset
    sampler: Sampler
    run_directory: RunDirectory
    base_policy: Policy
    model_specs: tuple[ModelSpec, ...]
    calibration: Split | None = None

    @classmethod
    def from_experiment(cls, experiment: Experiment, dataset: Dataset, workdir: Path) -> Self:
        run_directory = RunDirectory(workdir)
        options, calibration = experiment.evaluation, None
        if options.get_guarantee_targets():
            fraction, seed = options.calibration_fraction, experiment.data.split_seed
            dataset, calibration = hold_out_calibration_split(dataset, fraction, seed)
        hierarchy = load_hierarchy(
            dataset.hierarchy, dataset.labels, options.harm, options.normal_labels or None
        )
        devices = DeviceMesh.from_batch_size(experiment.train.batch_size)
        head = make_head(experiment.loss, hierarchy, dataset.multi_label, dataset.train.targets)
        # A resumed run keeps the grade order that it was trained with.
        is_resumed = run_directory.is_started and run_directory.has_checkpoints
        if head.name == "kappa" and not options.grades and not is_resumed:
            validate_grade_order(hierarchy.labels)
        policy = build_base_policy(
            head, options.miss_cost, options.costs, options.grades, options.rule
        )
        policy = policy.replace(unit=IMAGE if calibration is None else options.unit)
        if is_resumed and "normal_labels" not in run_directory.read_identity()["data"]:
            policy = Policy.from_json(downgrade_policy(policy.to_json()))
        head = attach_costs(head, policy, include_matrix=bool(options.costs))
        if calibration is not None:
            validate_calibration_split(policy, calibration, options)
        specs = plan_model_specs(experiment)
        precision = run_directory.read_identity()["precision"] if is_resumed else None
        network = build_network(experiment, dataset.channels, head.size, specs, precision)
        steps_per_epoch = count_batches(len(dataset.train), experiment.train.batch_size)
        if experiment.train.epochs and experiment.train.accumulate > steps_per_epoch:
            raise InputError(
                f"train.accumulate is {experiment.train.accumulate}, but an epoch has only "
                f"{steps_per_epoch} steps. Lower it, or lower train.batch_size."
            )
        # Prediction always uses float32, so that decisions do not depend on batch composition.
        float32_network = dataclasses.replace(network, precision="float32")
        return cls(
            experiment=experiment,
            network=network,
            head=head,
            example_count=len(dataset.train),
            dataset=dataset,
            sampler=Sampler(
                network=float32_network, devices=devices, seed=experiment.seed, recorded_layers=None
            ),
            run_directory=run_directory,
            base_policy=policy,
            model_specs=specs,
            calibration=calibration,
        )

    @property
    def model_name(self) -> str:
        """The architecture's name, or the joined names of a mixed ensemble's members."""
        return " + ".join(dict.fromkeys(spec.name for spec in self.model_specs))
