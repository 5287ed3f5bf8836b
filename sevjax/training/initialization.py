"""The initial weights and prior of a run, and the transfer of a trained head by label name."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np
import scipy

from sevjax.bayes.variational import Prior
from sevjax.core.heads import Head, SigmoidHead, SoftmaxHead, TreeHead
from sevjax.errors import InputError
from sevjax.experiment.saved_model import SavedModel, build_network
from sevjax.files.names import normalize_name
from sevjax.models.network import HEAD_BIAS, HEAD_KERNEL, Network, Weights
from sevjax.models.pretrained import WeightsSource, find_weights, import_weights
from sevjax.models.scaling import SCALING_FROM_WEIGHTS
from sevjax.models.spec import ModelSpec
from sevjax.runtime.devices import copy_to_host
from sevjax.training.steps import StepContext

logger = logging.getLogger(__name__)

NO_LABEL = "(no label)"
# The lower bound on a kernel's standard deviation, for kernels that are initialized to zero.
MIN_STD = 1e-3
# Scaling to [-1, 1] divides pixels by 0.5, whereas ImageNet's normalization divides by 0.226.
IMAGENET_CONTRAST = 0.5 / 0.226
MAX_LISTED_NAMES = 20


class TrainedHead(NamedTuple):
    """A trained linear layer with K named logits.

    Attributes:
      source_name: The name of its run or file, for messages.
      weights: Contains `HEAD_KERNEL` [C, K] and `HEAD_BIAS` [K].
      outputs: The name of each logit, or "" if it has none.
      head: The `Head` of its run. An imported layer has none, and is interpreted by the new loss.
    """

    source_name: str
    weights: Weights
    outputs: tuple[str, ...]
    head: Head | None = None


class HeadTransfer(NamedTuple):
    """The new head's weights, and the names of its transferred and newly initialized outputs.

    `is_exact` is True if every label keeps the probability that the trained head gives it.
    """

    weights: Weights
    transferred: list[str]
    initialized: list[str]
    is_exact: bool


def get_output_names(head: Head) -> tuple[str, ...]:
    if isinstance(head, TreeHead):
        return head.hierarchy.nodes
    return (*head.hierarchy.labels, NO_LABEL)[: head.size]


def _init_head(head: Head, feature_count: int) -> Weights:
    """Returns the weights of an untrained head, which predicts the base rates."""
    kernel = np.zeros((feature_count, head.size), np.float32)
    return {HEAD_KERNEL: kernel, HEAD_BIAS: head.initial_bias}


def transfer_head(old: TrainedHead, head: Head) -> HeadTransfer:
    """Copies the outputs of `old` that `head` also has, regardless of name case and order."""
    old_indices, names = _index_outputs(old), get_output_names(head)
    targets = [index for index, name in enumerate(names) if normalize_name(name) in old_indices]
    sources = [old_indices[normalize_name(names[index])] for index in targets]
    old_kernel, old_bias = old.weights[HEAD_KERNEL], old.weights[HEAD_BIAS]
    weights = _init_head(head, len(old_kernel))
    # A softmax over (0, z) equals the sigmoid of z, so one sigmoid determines a two-class head.
    is_binary = isinstance(head, SoftmaxHead) and (head.size, len(targets)) == (2, 1)
    from_sigmoid = is_binary and (
        len(old.outputs) == 1 or (isinstance(old.head, SigmoidHead) and old.head.multi_label)
    )
    if from_sigmoid:
        weights[HEAD_BIAS][:] = 0
    old_offset = _get_logit_offset(old.head)[sources] if old.head else 0
    weights[HEAD_KERNEL][:, targets] = old_kernel[:, sources]
    offset = _get_logit_offset(head)[targets] - old_offset
    weights[HEAD_BIAS][targets] = old_bias[sources] + offset
    initialized = [name for name in names if normalize_name(name) not in old_indices]
    is_exact = from_sigmoid or (not initialized and _has_same_link(old.head, head))
    return HeadTransfer(
        weights=weights,
        transferred=[names[index] for index in targets],
        initialized=initialized,
        is_exact=is_exact,
    )


def _index_outputs(old: TrainedHead) -> dict[str, int]:
    indices = {normalize_name(name): index for index, name in enumerate(old.outputs) if name}
    for name, count in Counter(normalize_name(name) for name in old.outputs if name).items():
        if count > 1:
            raise InputError(
                f"{old.source_name} has {count} outputs named {old.outputs[indices[name]]!r}. Give "
                "each a unique name, or none, in model.labels."
            )
    return indices


def _get_logit_offset(head: Head) -> np.ndarray:
    """Returns the log weight by which `weighted_bce` shifts each logit."""
    if head.name != "weighted_bce":
        return np.zeros(head.size, np.float32)
    return head.initial_bias - scipy.special.logit(head.base_rates).astype(np.float32)


def _has_same_link(old: Head | None, new: Head) -> bool:
    """Returns whether both heads map logits to probabilities in the same way."""
    if old is None:
        return True
    if (type(old), old.multi_label) != (type(new), new.multi_label):
        return False
    return not isinstance(new, TreeHead) or _get_node_parents(old) == _get_node_parents(new)


def _get_node_parents(head: Head) -> dict[str, str]:
    """Returns each node's parent, on which its logit is conditional."""
    names = [*map(normalize_name, head.hierarchy.nodes), ""]
    return {names[node]: names[parent] for node, parent in enumerate(head.hierarchy.parents)}


def init_weights(context: StepContext) -> Weights:
    """Returns the weights of `train.start_from`, or else pretrained or random weights."""
    model, train = context.experiment.model, context.experiment.train
    if train.start_from:
        return _load_run_weights(context, train.start_from, context.network, not train.epochs)
    if model.pretrained:
        return _load_pretrained_weights(context, find_weights(model))
    weights = jax.jit(context.network.init)(context.derive_key("initialize"))
    return copy_to_host(weights) | _init_new_head(context)


def load_member_weights(context: StepContext, run_directory: str, spec: ModelSpec) -> Weights:
    """Returns a finished run's weights for the network `spec`, in this run's label order."""
    experiment, channels = context.experiment, context.network.image_shape[-1]
    data = dataclasses.replace(experiment.data, image_size=spec.image_size)
    member = dataclasses.replace(experiment, data=data)
    network = build_network(member, channels, context.head.size, [spec])
    return _load_run_weights(context, run_directory, network, require_exact=True)


def _load_run_weights(
    context: StepContext, run_directory: str, network: Network, require_exact: bool
) -> Weights:
    saved = SavedModel.load(run_directory)
    weights, outputs = saved.posterior.weights, get_output_names(saved.head)
    head = TrainedHead(source_name=run_directory, weights=weights, outputs=outputs, head=saved.head)
    backbone = saved.get_backbone_weights(network, run_directory)
    return backbone | _reuse_head(context, head, require_exact)


def _load_pretrained_weights(context: StepContext, source: WeightsSource) -> Weights:
    model, train, network = context.experiment.model, context.experiment.train, context.network
    weights = import_weights(network, source.file, model.architecture.head_name)
    if source.scaling is None and model.input_scaling.casefold() == SCALING_FROM_WEIGHTS:
        logger.warning(
            f"{source.name} has no config that specifies its input scaling, so the default for "
            f"{model.name} is used. If it was trained with another, set model.input_scaling."
        )
    if head := _find_head(context, source, weights):
        return weights | _reuse_head(context, head, require_exact=not train.epochs)
    if not train.epochs:
        raise InputError(
            f"train.epochs is 0, but {source.name} has no head for this data's labels. Name its "
            "head's outputs, in order, in model.labels, or train for 1 epoch or more."
        )
    if HEAD_KERNEL in weights:
        hint = " To keep it, name its outputs in model.labels." if model.weights else ""
        old_head = f"The head of {source.name} ({len(weights[HEAD_BIAS]):,} outputs)"
        logger.warning("%s is replaced by a new one.%s", old_head, hint)
    else:
        logger.warning("%s has no linear head, so a new one is initialized.", source.name)
    if train.scope != "all" and not network.classifier.scaling:
        # A frozen trunk keeps ImageNet's statistics, so it needs ImageNet's input scale.
        weights[network.get_kernel_paths()[0]] *= IMAGENET_CONTRAST
    return weights | _init_new_head(context)


def _find_head(context: StepContext, source: WeightsSource, weights: Weights) -> TrainedHead | None:
    """Returns the imported head if `model.labels` or its config names any of this run's labels."""
    text, expected = context.experiment.model.labels, get_output_names(context.head)
    # Blank names are kept, because each name's index identifies an output.
    configured = tuple(name.strip() for name in text.split("|" if "|" in text else ","))
    names, output_count = configured if text else source.labels, len(weights.get(HEAD_BIAS, ()))
    is_shared = not set(map(normalize_name, names)).isdisjoint(map(normalize_name, expected))
    if is_shared and len(names) == output_count:
        return TrainedHead(source_name=source.name, weights=weights, outputs=names)
    if not text:
        return None
    if not output_count:
        classifier = context.experiment.model.architecture.head_name
        reason = f"{source.name} has no head that is one linear layer named {classifier}"
    elif len(names) != output_count:
        reason = f"the head of {source.name} has {output_count:,} outputs; name each, in order"
    else:
        reason = f"none matches the data's labels ({_format_names(expected)}); use their spelling"
    raise InputError(
        f"model.labels has {len(names):,} names, but {reason}. Or omit model.labels to train "
        "a new head."
    )


def _reuse_head(context: StepContext, old: TrainedHead, require_exact: bool) -> Weights:
    weights, transferred, initialized, is_exact = transfer_head(old, context.head)
    if require_exact and not is_exact:
        missing, trained = _format_names(initialized), _format_names(filter(None, old.outputs))
        reason = f"has no output for {missing}" if initialized else "gives other probabilities"
        loss = f", with loss.name={old.head.name}" if old.head else ""
        raise InputError(
            f"{old.source_name} would be used without training, but under {context.head.name} its "
            f"head {reason}. It was trained on {trained}{loss}. Use those labels and that loss, or "
            "fine-tune it for 1 epoch or more."
        )
    if not transferred:
        logger.warning("The head of %s has no matching label and is replaced.", old.source_name)
    elif initialized or len(transferred) < len(old.outputs) or old.head is None:
        new = f" Those for {_format_names(initialized)} are new." if initialized else ""
        count, names = len(old.outputs), _format_names(transferred)
        logger.warning(f"Of the {count:,} outputs of {old.source_name}, kept: {names}.{new}")
    return weights


def _init_new_head(context: StepContext) -> Weights:
    return _init_head(context.head, context.network.shapes[HEAD_KERNEL].shape[0])


def _format_names(names: Iterable[str]) -> str:
    names = list(names)
    suffix = f" and {len(names) - MAX_LISTED_NAMES:,} more" if names[MAX_LISTED_NAMES:] else ""
    return ", ".join(names[:MAX_LISTED_NAMES]) + suffix


def make_prior(context: StepContext, weights: Weights, paths: Iterable[str]) -> Prior:
    """Returns the configured Gaussian prior on the kernels `paths`, given the initial `weights`."""
    inference = context.experiment.inference

    def get_sigma(path: str) -> float:
        if inference.prior_sigma or path == HEAD_KERNEL:
            return inference.prior_sigma or inference.head_prior_sigma
        return inference.prior_scale * max(float(np.std(weights[path])), MIN_STD)

    means = {path: weights[path] for path in paths}
    if inference.prior_mean == "zero":
        means = jax.tree.map(np.zeros_like, means)
    return Prior(means, {path: np.array(get_sigma(path), np.float32) for path in means})
