"""Locates pretrained PyTorch weights, parses their config files and imports them from safetensors.

Layers have the same names as in PyTorch, so no name mapping table is needed.
"""

import dataclasses
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from sevjax.errors import InputError
from sevjax.files.storage import read_json
from sevjax.models.architectures import ARCHITECTURES, CUSTOM, ModelOptions
from sevjax.models.backbones.vit import DINOV2, TIMM, resize_position_embeddings
from sevjax.models.network import HEAD_BIAS, HEAD_KERNEL, Network, Weights, get_stage
from sevjax.models.scaling import Scaling

WEIGHTS_FILE, CONFIG_FILE = "model.safetensors", "config.json"
PREPROCESSOR_FILE = "preprocessor_config.json"
PICKLE_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".pkl", ".tar")
_CONVERSION_HINT = "safetensors.torch.save_model(model, 'model.safetensors')"
_HUB_ID = re.compile(r"(?:hf[-_]hub:|https://huggingface\.co/)?(\w[\w.-]*/[\w.-]+)/?(?:@(.+))?")
# The keys of timm's `model_args` that affect at most the shapes of tensors.
_IGNORED_ARGUMENTS = re.compile(r"num_classes|in_chans|(dynamic_)?img_size|\w*drop\w*_rate")

_TORCH_NAMES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
# Newer releases of transformers use other state dict names for DINOv2's attention.
_ATTENTION_RENAMES = {
    "attention.q_proj": "attention.attention.query",
    "attention.k_proj": "attention.attention.key",
    "attention.v_proj": "attention.attention.value",
    "attention.o_proj": "attention.output.dense",
}
# No logit depends on BatchNorm's counter, DINOv2's mask, or torchxrayvision's thresholds.
_UNUSED_TENSORS = ("num_batches_tracked", "embeddings.mask_token", "op_threshs")
_POSITION_LAYOUTS = {f"params/trunk/{layout.positions}": layout for layout in (TIMM, DINOV2)}
# The weights of red, green and blue in Pillow's grayscale conversion.
LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)


@dataclasses.dataclass(frozen=True)
class WeightsSource:
    """A pretrained weights file and its metadata.

    Attributes:
      name: The name to use in messages.
      file: The safetensors file.
      scaling: The input normalization of the weights, if their config specifies it.
      labels: The names of the head's outputs, if the config lists them.
    """

    name: str
    file: Path
    scaling: Scaling | None = None
    labels: tuple[str, ...] = ()


def find_weights(model: ModelOptions) -> WeightsSource:
    """Returns the pretrained weights of `model`, downloading them from Hugging Face if needed.

    Raises:
      InputError: The weights cannot be found, or their config describes another architecture.
    """
    if not model.weights:
        repository, _, commit = model.architecture.default_weights.partition("@")
        file = _download_file(repository, commit)
        return WeightsSource(name=repository, file=file, scaling=model.architecture.scaling)
    path, hub_match = Path(model.weights), _HUB_ID.fullmatch(model.weights)
    if path.is_dir():
        return _load_source(model.weights, _find_weights_file(path), model)
    if path.suffix in PICKLE_SUFFIXES:
        raise InputError(
            f"{path} is a PyTorch pickle, which could run code when opened. Load it in PyTorch, "
            f"save it with {_CONVERSION_HINT}, and pass that file."
        )
    if path.is_file():
        # A config describes only the file with the standard name, not others in its directory.
        if path.name == WEIGHTS_FILE:
            return _load_source(str(path), path, model)
        return WeightsSource(name=str(path), file=path)
    if not hub_match or path.suffix == ".safetensors":
        raise InputError(
            f"model.weights is {model.weights!r}, which is not a file, directory or Hugging Face "
            "repository (OWNER/NAME)."
        )
    repository, revision = hub_match.groups()
    file = _download_file(repository, revision or "main")
    commit = file.parent.name
    config = _download_file(repository, commit, CONFIG_FILE, required=False)
    if "pretrained_cfg" not in _read_optional_json(config):
        _download_file(repository, commit, PREPROCESSOR_FILE, required=False)
    return _load_source(f"{repository}@{commit}", file, model)


def _download_file(
    repository: str, revision: str, name: str = WEIGHTS_FILE, required: bool = True
) -> Path:
    """Returns the path of the file `name` in Hugging Face's cache, downloading it if needed.

    If the repository has no such file and it is not `required`, the returned path is not a file.
    """
    import huggingface_hub
    from huggingface_hub.errors import RemoteEntryNotFoundError

    # Checking the cache first avoids a network timeout on an offline machine.
    cached = huggingface_hub.try_to_load_from_cache(repository, name, revision=revision)
    if isinstance(cached, str):
        return Path(cached)
    if cached is not None and not required:
        return Path()
    try:
        return Path(huggingface_hub.hf_hub_download(repository, name, revision=revision))
    except RemoteEntryNotFoundError as error:
        if not required:
            return Path()
        raise InputError(
            f"{repository} has no {name}. Load its model in PyTorch, save it with "
            f"{_CONVERSION_HINT}, and pass --config.model.weights=FILE."
        ) from error
    # A proxy error or a failed transfer raises the HTTP library's exceptions, not OSError.
    except Exception as error:
        raise InputError(
            f"{repository} is not a local directory, and its {name} could not be fetched from "
            f"Hugging Face ({type(error).__name__}). Check the name and the network, or copy "
            f"https://huggingface.co/{repository}/tree/{revision} into a directory and pass "
            "--config.model.weights=DIRECTORY, or start from random weights with "
            "--config.model.pretrained=False."
        ) from error


def _find_weights_file(directory: Path) -> Path:
    files = [*directory.glob(WEIGHTS_FILE)] or sorted(directory.glob("*.safetensors"))
    if len(files) != 1:
        raise InputError(
            f"{directory} holds {len(files)} safetensors files and no {WEIGHTS_FILE}. Pass the "
            f"file itself, or save the model in PyTorch with {_CONVERSION_HINT}."
        )
    return files[0]


def _read_optional_json(file: Path) -> dict[str, Any]:
    return read_json(file) if file.is_file() else {}


def _load_source(name: str, file: Path, model: ModelOptions) -> WeightsSource:
    """Describes `file` from the timm or transformers config in its directory."""
    config = _read_optional_json(file.with_name(CONFIG_FILE))
    preprocessor = _read_optional_json(file.with_name(PREPROCESSOR_FILE))
    if "inference" in config and "train" in config:
        raise InputError(f"{name} is a sevjax run. Set train.start_from to it instead.")
    try:
        description = _describe_architecture(config)
        scaling, labels = _parse_config_scaling(config, preprocessor), _parse_config_labels(config)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"The config beside {file} is not in timm's or transformers' format ({error!r}). Fix "
            "it, or pass a copy of the weights file alone and set model.input_scaling."
        ) from error
    if description and model.name != CUSTOM:
        _validate_architecture(name, description, model.name)
    return WeightsSource(name=name, file=file, scaling=scaling, labels=labels)


def _describe_architecture(config: dict[str, Any]) -> str:
    """Returns the text to match with `name_pattern`, with any option that alters the outputs."""
    if config.get("model_type") == "dinov2":
        return (
            f"dinov2, {config['hidden_size']} wide, {config['num_attention_heads']} heads, "
            f"{config.get('hidden_act', 'gelu')}, epsilon {config.get('layer_norm_eps', 1e-6)}"
        )
    if "architecture" not in config:
        return f"transformers' {config['model_type']}" if "model_type" in config else ""
    name = config["architecture"]
    arguments = {"global_pool": config.get("global_pool"), **(config.get("model_args") or {})}
    overrides = {key: arguments[key] for key in arguments if not _IGNORED_ARGUMENTS.fullmatch(key)}
    if overrides["global_pool"] in (None, "", "token" if "patch" in name else "avg"):
        del overrides["global_pool"]
    return f"{name} with {overrides}" if overrides else name


def _validate_architecture(source: str, description: str, model_name: str) -> None:
    patterns = {name: architecture.name_pattern for name, architecture in ARCHITECTURES.items()}
    names = [name for name, pattern in patterns.items() if re.fullmatch(pattern, description)]
    if not names:
        raise InputError(
            f"{source} holds a network that sevjax does not have: {description}. "
            "docs/reference/models.md lists the supported architectures and layouts."
        )
    if model_name not in names:
        raise InputError(
            f"{source} holds a {names[0]}, but model.name is {model_name!r}. Pass "
            f"--config.model.name={names[0]}."
        )


def _parse_config_scaling(config: dict[str, Any], preprocessor: dict[str, Any]) -> Scaling | None:
    if "mean" in (timm := config.get("pretrained_cfg", config)):
        return Scaling.from_mean_std(timm["mean"], timm["std"])
    if not preprocessor:
        return None
    white = 255.0
    if preprocessor.get("do_rescale", True):
        white *= preprocessor.get("rescale_factor", 1 / 255)
    if not preprocessor.get("do_normalize", True):
        return Scaling.from_mean_std(0, 1 / white)
    mean, std = preprocessor["image_mean"], preprocessor["image_std"]
    return Scaling.from_mean_std(np.divide(mean, white), np.divide(std, white))


def _parse_config_labels(config: dict[str, Any]) -> tuple[str, ...]:
    names = config.get("label_names") or config.get("id2label") or ()
    if isinstance(names, dict):
        names = [names[index] for index in sorted(names, key=int)]
    return tuple(map(str, names))


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    try:
        return safetensors.numpy.load_file(path)
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} cannot be read as a safetensors file: {error}") from error


def to_torch_name(path: str) -> str:
    _, _, *layers, name = path.split("/")
    return ".".join([*layers, _TORCH_NAMES.get(name, name)])


def import_weights(network: Network, file: Path, head_name: str) -> Weights:
    """Returns the backbone weights in a PyTorch `file`, adapted to `network`, and the file's head.

    Args:
      network: Defines the names and shapes of the backbone's weights.
      file: A state dict in safetensors format.
      head_name: The name of the head in `file`.

    Returns:
      float32 weights. The head has as many outputs as in `file`. It is omitted unless it is a
      single linear layer on the backbone's features.

    Raises:
      InputError: A backbone tensor is missing, unexpected, of the wrong shape or not finite.
    """
    first_kernel = network.get_kernel_paths()[0]
    tensors = _normalize_names(read_tensors(file), to_torch_name(first_kernel))
    head_names = [name for name in sorted(tensors) if name.startswith(f"{head_name}.")]
    weights = _import_linear_head([tensors.pop(name) for name in head_names], network)
    problems = [f"{head_name} is not finite"] if not _all_finite(*weights.values()) else []
    for path, expected in network.shapes.items():
        if get_stage(path) == "head":
            continue
        if (name := to_torch_name(path)) not in tensors:
            problems.append(f"{name} is missing")
            continue
        stored = tensor = tensors.pop(name).astype(np.float32)
        if path.endswith("/kernel") and tensor.ndim > 1:
            tensor = np.moveaxis(tensor, (0, 1), (-1, -2))
        weights[path] = np.ascontiguousarray(adapt_weight_to_input(network, path, tensor))
        if weights[path].shape != expected.shape:
            problems.append(f"{name} has the wrong shape, {stored.shape}")
        elif not _all_finite(tensor):
            problems.append(f"{name} is not finite")
    problems += [f"{name} is extra" for name in tensors]
    if problems:
        suffix = f", and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise InputError(
            f"{file} does not hold this architecture's weights: {', '.join(problems[:5])}{suffix}. "
            "Check model.name and model.weights."
        )
    return weights


def adapt_weight_to_input(network: Network, path: str, weight: np.ndarray) -> np.ndarray:
    """Returns `weight`, adapted to the channel count and size of `network`'s input images.

    An RGB kernel is summed, which equals repeating a grayscale image's channel. A grayscale kernel
    is weighted by `LUMA`, which equals converting an RGB image. Position embeddings are resized.
    """
    expected = network.shapes[path].shape
    if weight.shape == expected or weight.ndim != len(expected):
        return weight
    if path in _POSITION_LAYOUTS and math.isqrt(weight.shape[1]) ** 2 + 1 == weight.shape[1]:
        return resize_position_embeddings(weight, expected[1], _POSITION_LAYOUTS[path])
    if path == network.get_kernel_paths()[0] and (weight.shape[-2], expected[-2]) == (3, 1):
        return weight.sum(-2, keepdims=True)
    if path != network.get_kernel_paths()[0] or (weight.shape[-2], expected[-2]) != (1, 3):
        return weight
    if (scaling := network.classifier.scaling) and len(scaling.mean) > 1:
        raise InputError(
            "model.weights takes one channel, so it cannot have been trained with an RGB scaling. "
            "Set model.input_scaling to the values of black and white that it was trained on, "
            "such as -1024,1024 for torchxrayvision's, or to MEAN/STD."
        )
    return weight * LUMA


def _normalize_names(tensors: dict[str, np.ndarray], first_name: str) -> dict[str, np.ndarray]:
    """Strips the wrapper prefixes, such as "module.", that precede `first_name` in `tensors`."""
    matches = (name for name in tensors if f".{name}".endswith(f".{first_name}"))
    full_name = min(matches, key=len, default=first_name)
    wrappers = full_name.removesuffix(first_name).split(".")[:-1]
    normalized = {}
    for name, tensor in tensors.items():
        for wrapper in wrappers:
            name = name.removeprefix(f"{wrapper}.")
        for new_name, old_name in _ATTENTION_RENAMES.items():
            name = name.replace(new_name, old_name)
        if not name.endswith(_UNUSED_TENSORS):
            normalized[name] = tensor
    # Colliding names mean that the file holds two networks. Keep both, so that the import fails.
    used = {name: tensor for name, tensor in tensors.items() if not name.endswith(_UNUSED_TENSORS)}
    return normalized if len(normalized) == len(used) else used


def _import_linear_head(tensors: list[np.ndarray], network: Network) -> Weights:
    """Returns the head's weights from its `tensors` in name order (bias first), or {}."""
    if not tensors:
        return {}
    *biases, weight = (tensor.astype(np.float32) for tensor in tensors)
    is_linear = weight.shape[1:] == network.shapes[HEAD_KERNEL].shape[:1]
    if not is_linear or [bias.shape for bias in biases] not in ([], [weight.shape[:1]]):
        return {}
    bias = biases[0] if biases else np.zeros(len(weight), np.float32)
    return {HEAD_KERNEL: np.ascontiguousarray(weight.T), HEAD_BIAS: bias}


def _all_finite(*arrays: np.ndarray) -> bool:
    return all(np.isfinite(array).all() for array in arrays)
