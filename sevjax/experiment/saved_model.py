"""The network that an experiment specifies, and the trained model that its run directory stores."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import jax
import numpy as np
import safetensors.numpy
from flax import traverse_util

from sevjax.bayes.posteriors import POSTERIORS, Posterior
from sevjax.config.options import Experiment
from sevjax.config.recipes import choose_precision
from sevjax.config.user_code import compute_source_checksums, find_module_files, report_user_errors
from sevjax.core.heads import Head
from sevjax.core.hierarchy import Hierarchy
from sevjax.errors import InputError
from sevjax.experiment.policies import load_policy
from sevjax.experiment.probes import Probe, find_probe_mismatches, probe_inference
from sevjax.experiment.run_directory import RunDirectory
from sevjax.files import storage
from sevjax.models.network import Network, Weights, get_stage
from sevjax.models.ood import MahalanobisDetector
from sevjax.models.pretrained import adapt_weight_to_input, find_weights, read_tensors
from sevjax.models.scaling import SCALING_FROM_WEIGHTS, Scaling, parse_scaling
from sevjax.models.spec import ModelSpec, build_classifier
from sevjax.policy.policy import Policy


def plan_model_specs(experiment: Experiment) -> tuple[ModelSpec, ...]:
    """Returns the model spec of a run that is about to train, or one per mixed-ensemble member.

    Raises:
      InputError: The initial weights are incompatible with the settings.
    """
    model, inference = experiment.model, experiment.inference
    requested = ModelSpec(
        name=model.name,
        image_size=experiment.data.image_size,
        scaling=parse_scaling(model.input_scaling),
        pooling=model.pooling,
    )
    if inference.method == "ensemble" and inference.member_runs:
        return _plan_member_specs(inference.member_runs, requested)
    if experiment.train.start_from:
        return (_plan_warm_start_spec(experiment, requested),)
    if model.pretrained and model.input_scaling.casefold() == SCALING_FROM_WEIGHTS:
        return (dataclasses.replace(requested, scaling=_find_pretrained_scaling(experiment)),)
    return (requested,)


def _read_single_spec(run_path: str, requested: ModelSpec) -> ModelSpec:
    stored_specs = RunDirectory.open_finished(run_path).read_model()["blueprints"]
    with storage.wrap_schema_errors(run_path, "a run directory"):
        specs = list(map(ModelSpec.from_json, stored_specs))
    if len(specs) > 1:
        raise InputError(f"{run_path} is a mixed ensemble. Name its members' runs.")
    return specs[0] if specs else ModelSpec(requested.name, requested.image_size)


def _plan_member_specs(run_paths: tuple[str, ...], requested: ModelSpec) -> tuple[ModelSpec, ...]:
    members = tuple(_read_single_spec(run_path, requested) for run_path in run_paths)
    max_size, size = max(member.image_size for member in members), requested.image_size
    if size < max_size:
        raise InputError(
            f"A member was trained at {max_size} px, but data.image_size is {size}. "
            f"Pass --config.data.image_size={max_size}; each member then reads its own size."
        )
    is_uniform = len(set(members)) == 1 and (members[0].name, max_size) == (requested.name, size)
    return members[:1] if is_uniform else members


def _plan_warm_start_spec(experiment: Experiment, requested: ModelSpec) -> ModelSpec:
    """Returns `requested` with the input scaling that `train.start_from` was trained with."""
    run_path = experiment.train.start_from
    source = _read_single_spec(run_path, requested)
    if source.name != requested.name:
        raise InputError(
            f"{run_path} holds another network: {source.name}, where model.name is "
            f"{requested.name!r}. Pass --config.model.name={source.name}."
        )
    if requested.scaling and requested.scaling != source.scaling:
        raise InputError(
            f"{run_path} was trained on another model.input_scaling, which its weights need. Pass "
            f"--config.model.input_scaling={SCALING_FROM_WEIGHTS}."
        )
    if source.pooling != requested.pooling and not experiment.train.epochs:
        raise InputError(
            f"train.epochs is 0, and {run_path} was trained with another pooling. Pass "
            f"--config.model.pooling={source.pooling}."
        )
    return dataclasses.replace(requested, scaling=source.scaling)


def _find_pretrained_scaling(experiment: Experiment) -> Scaling | None:
    model = experiment.model
    if not model.weights:
        return model.architecture.scaling
    source = find_weights(model)
    if source.scaling is None and not experiment.train.epochs:
        raise InputError(
            f"{source.name} has no config that specifies its input scaling, which must be exact "
            "when train.epochs is 0. Set model.input_scaling to imagenet, to the values of black "
            "and white (such as -1024,1024), or to MEANS/STDS."
        )
    return source.scaling or model.architecture.scaling


def build_network(
    experiment: Experiment,
    channel_count: int,
    output_count: int,
    model_specs: Sequence[ModelSpec] = (),
    stored_precision: str | None = None,
) -> Network:
    """Returns the network of a saved model's `model_specs`, or else the one that would train."""
    size = 1 if experiment.data.has_features else experiment.data.image_size
    specs = model_specs or plan_model_specs(experiment)
    drop_rate = experiment.train.stochastic_depth
    classifier = build_classifier(specs, output_count, experiment.model, drop_rate)
    precision = choose_precision(experiment, stored_precision)
    network = Network(
        classifier=classifier, image_shape=(size, size, channel_count), precision=precision
    )
    if experiment.model.custom_parts:
        hint = (
            f"The module is called as module(images, train) on [B, {size}, {size}, "
            f"{channel_count}] images, and must return [B, H, W, C] or [B, C] features."
        )
        with report_user_errors(find_module_files(experiment.model), "model.module", hint):
            network.get_kernel_paths()  # Traces the module.
    return network


@dataclasses.dataclass(frozen=True)
class SavedModel:
    """A trained posterior, with everything needed to rebuild its network and interpret it.

    Attributes:
      posterior: The weights' distribution, in host memory.
      head: The labels, the hierarchy and the loss.
      channel_count: 1 for gray images, 3 for color.
      policy: Converts probabilities to decisions.
      probe: A custom module's features on a fixed input. None for a built-in architecture, and
        in runs of version 0.2 and earlier.
      model_specs: The spec of the network, or of each member of a mixed ensemble.
      backbone_sample_count: The backbone samples of nested Monte Carlo, or None to disable it.
      ood_detector: The out-of-distribution detector, or None if the run stored none.
    """

    posterior: Posterior
    head: Head
    channel_count: int
    policy: Policy
    probe: Probe | None
    model_specs: tuple[ModelSpec, ...]
    backbone_sample_count: int | None = None
    ood_detector: MahalanobisDetector | None = None

    def save(self, run_path: Path, fingerprint: str) -> None:
        """Writes the model into `run_path`, with the `fingerprint` of its dataset."""
        run = RunDirectory(run_path)
        detector = self.ood_detector.to_arrays() if self.ood_detector else {}
        tree = self.posterior.to_arrays() | {"familiarity": detector}
        arrays = jax.tree.map(lambda array: np.asarray(array, order="C"), tree)
        content = safetensors.numpy.save(traverse_util.flatten_dict(arrays, sep=":"))
        with storage.replace_atomically(run.weights_file) as temporary:
            temporary.write_bytes(content)
        metadata = {
            "format": storage.FORMAT_VERSION,
            "posterior": self.posterior.kind,
            "hierarchy": self.head.hierarchy.to_json(),
            "head": self.head.to_json(),
            "channels": self.channel_count,
            "fingerprint": fingerprint,
            "policy": self.policy.to_json(),
            "probe": self.probe,
            "blueprints": [spec.to_json() for spec in self.model_specs],
            "backbone_draws": self.backbone_sample_count,
        }
        storage.write_json(run.model_file, metadata)

    @classmethod
    def load(cls, run_path: str | os.PathLike[str]) -> Self:
        run = RunDirectory.open_finished(run_path)
        stored = run.read_model()
        try:
            arrays = traverse_util.unflatten_dict(read_tensors(run.weights_file), sep=":")
            detector = arrays.pop("familiarity", None)
            return cls(
                posterior=POSTERIORS[stored["posterior"]].from_arrays(arrays),
                head=Head.from_json(stored["head"], Hierarchy.from_json(stored["hierarchy"])),
                channel_count=stored["channels"],
                policy=load_policy(run_path),
                probe=stored["probe"],
                model_specs=tuple(map(ModelSpec.from_json, stored["blueprints"])),
                backbone_sample_count=stored["backbone_draws"],
                ood_detector=detector and MahalanobisDetector.from_arrays(detector),
            )
        except (KeyError, TypeError, InputError) as error:
            raise InputError(
                f"{run} has a damaged {run.model_file.name} or {run.weights_file.name} ({error}). "
                f"Copy them again, or delete its {run.report_file.name} and repeat the training "
                "command, which rewrites them from the checkpoints."
            ) from error

    def verify_module(
        self, experiment: Experiment, network: Network, run_path: str | os.PathLike[str]
    ) -> None:
        """Raises an InputError unless the custom module in `network` is the trained one."""
        if not experiment.model.custom_parts:
            return
        run = RunDirectory(Path(run_path))
        hint = "Restore the module and the code that it imports, or pass its training config."
        if self.probe is None:
            description = storage.read_json(run.config_file)["model"]["module"]
            dependencies = run.read_model()["helpers"]
            if not compute_source_checksums(experiment.model).matches(description, dependencies):
                raise InputError(
                    f"The fields or source code of model.module, or of a definition that it uses, "
                    f"differ from those of {description}, which trained {run}. {hint}"
                )
            return
        self.get_backbone_weights(network, run_path)  # Raises if a path or a shape differs.
        if find_probe_mismatches(self.probe, probe_inference(network, self.posterior.weights)):
            raise InputError(
                f"model.module computes different features than when {run} was trained, from "
                f"the same weights and input. {hint}"
            )

    def get_backbone_weights(self, network: Network, run_path: str | os.PathLike[str]) -> Weights:
        """Returns the backbone's weights, adapted to the input of `network`, or raises."""
        shapes = network.shapes
        weights = {
            path: adapt_weight_to_input(network, path, weight) if path in shapes else weight
            for path, weight in self.posterior.weights.items()
            if get_stage(path) != "head"
        }
        stored = {path: weight.shape for path, weight in weights.items()}
        expected = {path: shapes[path].shape for path in shapes if get_stage(path) != "head"}
        for path in sorted(stored.keys() | expected.keys()):
            if stored.get(path) != expected.get(path):
                raise InputError(
                    f"{run_path} holds another network: {path} is {stored.get(path, 'absent')} "
                    f"there and {expected.get(path, 'absent')} here. Use the same model."
                )
        return weights
