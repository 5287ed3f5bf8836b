"""Compares sevjax with timm, torchvision and transformers, on the same weights.

    pip install -e ".[peers]"
    python benchmarks/pretrained_parity.py

It compares each architecture's logits on scikit-learn's two sample photographs. It also imports
PyTorch classifiers with their heads by training for 0 epochs, and compares `sevjax.predict` with
torchvision's pipeline on the same image files. Exits with status 1 if a difference exceeds 1e-3.
"""

import argparse
import importlib.metadata
import json
import platform
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import safetensors.torch
import timm
import torch
import torchvision
import transformers
from PIL import Image
from sklearn.datasets import load_sample_images
from torchvision import transforms

import sevjax
from sevjax.config import default_config, resolve
from sevjax.files.storage import write_json
from sevjax.models.architectures import ARCHITECTURES, ModelOptions
from sevjax.models.network import Classifier, Network
from sevjax.models.pretrained import find_weights, import_weights
from sevjax.models.scaling import IMAGENET
from sevjax.training.run import run

TOLERANCE = 1e-3
MODEL_NAMES = [name for name, entry in ARCHITECTURES.items() if entry.default_weights] + [
    "shufflenet_v2"
]
# The odd size is grayscale, which checks the one-channel stem against a 3-channel copy.
IMAGE_SHAPES = [(224, 224, 3), (97, 97, 1)]
PACKAGES = ["jax", "flax", "torch", "torchvision", "timm", "transformers"]
HEAD_LABELS, DATA_LABELS = ["Edema", "Hernia", "Mass"], ["Mass", "Edema"]
FILE_SIZE, IMAGE_SIZE, FILE_COUNT = 224, 112, 40


def load_photographs(shape: tuple[int, int, int]) -> np.ndarray:
    """Returns the sample photographs as [2, S, S, C], standardized with ImageNet statistics."""
    mode = "RGB" if shape[-1] == 3 else "L"
    images = [Image.fromarray(image) for image in load_sample_images().images]
    pixels = np.stack([image.convert(mode).resize(shape[:2]) for image in images])
    return ((pixels.reshape(-1, *shape) / 255 - 0.449) / 0.226).astype(np.float32)


def to_torch_images(images: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(images).permute(0, 3, 1, 2).expand(-1, 3, -1, -1)


def compute_torch_logits(model: torch.nn.Module, images: torch.Tensor) -> np.ndarray:
    output = model.eval()(images)
    return getattr(output, "logits", output).numpy()


def build_random_shufflenet() -> torch.nn.Module:
    """Returns a random ShuffleNet with the photographs' BatchNorm statistics and typical logits."""
    model = torchvision.models.shufflenet_v2_x1_0()
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = None
            layer.weight.uniform_(0.5, 1.5)
            layer.bias.normal_(0, 0.5)
    model.fc.weight.normal_(0, 0.1)
    for shape in IMAGE_SHAPES:
        model(to_torch_images(load_photographs(shape)))
    return model


def load_dinov2_with_random_head(name: str, labels: list[str]) -> torch.nn.Module:
    repository, commit = ARCHITECTURES[name].default_weights.split("@")
    model = transformers.Dinov2ForImageClassification.from_pretrained(
        repository, revision=commit, id2label=dict(enumerate(labels))
    )
    model.classifier.weight.normal_(0, 0.02)
    return model


def load_timm_model(name: str, size: int, **arguments) -> torch.nn.Module:
    size_arguments = {"img_size": size} if name.startswith("vit") else {}
    hub_name = f"hf-hub:{ARCHITECTURES[name].default_weights}"
    return timm.create_model(hub_name, pretrained=True, **size_arguments, **arguments)


def load_reference_model(
    name: str, size: int, directory: Path
) -> tuple[torch.nn.Module, Path, str]:
    """Returns the PyTorch model, its weights file, and a description of the weights' source."""
    torch.manual_seed(0)
    default_weights, file = ARCHITECTURES[name].default_weights, directory / f"{name}.safetensors"
    if default_weights.startswith("timm/"):
        return load_timm_model(name, size), find_weights(ModelOptions(name)).file, default_weights
    if default_weights:
        model = load_dinov2_with_random_head(name, list(map(str, range(1000))))
        source = f"{default_weights}, under a random head"
    else:
        model, source = build_random_shufflenet(), "torchvision's x1.0, randomly initialised"
    safetensors.torch.save_model(model, file)
    return model, file, source


def compare_logits(name: str, shape: tuple[int, int, int], directory: Path) -> dict:
    architecture, images = ARCHITECTURES[name], load_photographs(shape)
    model, file, source = load_reference_model(name, shape[0], directory)
    expected = compute_torch_logits(model, to_torch_images(images))
    network = Network(Classifier(*architecture.build(), expected.shape[-1]), shape)
    weights = import_weights(network, file, architecture.head_name)
    with jax.default_matmul_precision("highest"):
        actual, _ = jax.jit(network.apply)(weights, images)
    return {
        "model": name,
        "weights": source,
        "image_shape": shape,
        "largest_logit": float(np.abs(expected).max()),
        "largest_difference": float(np.abs(actual - expected).max()),
    }


def write_images(directory: Path) -> list[Path]:
    """Writes grayscale JPEG crops of the photographs, and a table of random labels."""
    directory.mkdir()
    rng, photos = np.random.default_rng(0), load_sample_images().images
    files = [directory / f"{index:02}.jpg" for index in range(FILE_COUNT)]
    for index, file in enumerate(files):
        top, left = rng.integers(0, 200, 2)
        crop = photos[index % 2][top : top + FILE_SIZE, left : left + FILE_SIZE]
        Image.fromarray(crop).convert("L").save(file)
    table = pd.DataFrame(rng.integers(0, 2, (FILE_COUNT, 2)), columns=DATA_LABELS)
    table.assign(path=[file.name for file in files]).to_csv(directory / "labels.csv", index=False)
    return files


# A saved classifier, its last input transform, and the config overrides that import it.
SavedClassifier = tuple[torch.nn.Module, Callable, dict]


def save_timm_directory(directory: Path) -> SavedClassifier:
    model = load_timm_model("convnext_tiny", IMAGE_SIZE, num_classes=len(HEAD_LABELS))
    model.head.fc.weight.normal_(0, 0.05)
    timm.models._hub.save_for_hf(model, directory, safe_serialization=True)
    normalize = transforms.Normalize(IMAGENET.mean, IMAGENET.std)
    return model, normalize, {"model.name": "convnext_tiny", "model.labels": ",".join(HEAD_LABELS)}


def save_transformers_directory(directory: Path) -> SavedClassifier:
    model, scaling = (
        load_dinov2_with_random_head("dinov2_small", HEAD_LABELS),
        ([0.53] * 3, [0.26] * 3),
    )
    model.save_pretrained(directory)
    processor = transformers.BitImageProcessor(image_mean=scaling[0], image_std=scaling[1])
    processor.save_pretrained(directory)
    return model, transforms.Normalize(*scaling), {"model.name": "dinov2_small"}


def save_one_channel_file(directory: Path) -> SavedClassifier:
    """Saves a one-channel DenseNet with torchxrayvision's input scaling."""
    model = load_timm_model("densenet121", IMAGE_SIZE, num_classes=len(HEAD_LABELS), in_chans=1)
    model.features.conv0.weight /= 500
    model.classifier.weight.normal_(0, 0.05)
    safetensors.torch.save_model(model, directory / "model.safetensors")
    settings = {"model.labels": ",".join(HEAD_LABELS), "model.input_scaling": "-1024,1024"}
    return model, lambda pixels: 2048 * pixels[:1] - 1024, settings | {"model.name": "densenet121"}


# The keys are the `saved_as` values in the results.
SAVE_FUNCTIONS = {
    "timm_folder": save_timm_directory,
    "transformers_folder": save_transformers_directory,
    "one_channel_file": save_one_channel_file,
}


def compare_probabilities(saved_as: str, files: list[Path], root: Path) -> dict:
    torch.manual_seed(0)
    directory = root / saved_as
    directory.mkdir()
    model, scale, settings = SAVE_FUNCTIONS[saved_as](directory)
    preprocess = transforms.Compose([transforms.Resize(IMAGE_SIZE), transforms.ToTensor(), scale])
    images = torch.stack([preprocess(Image.open(file).convert("RGB")) for file in files])
    expected = pd.DataFrame(
        1 / (1 + np.exp(-compute_torch_logits(model, images))), columns=HEAD_LABELS
    )
    common = {
        "data.name": "table",
        "data.dir": files[0].with_name("labels.csv"),
        "data.image_size": IMAGE_SIZE,
        "model.weights": directory,
        "train.epochs": 0,
        "train.precision": "float32",
        "evaluation.unfamiliar_images": 0,
    }
    run(resolve(default_config(), common | settings), directory / "run")
    actual, expected = sevjax.predict(directory / "run", files)[DATA_LABELS], expected[DATA_LABELS]
    return {
        "saved_as": saved_as,
        "settings": settings,
        "probabilities": [float(expected.min(axis=None)), float(expected.max(axis=None))],
        "largest_difference": float((actual - expected).abs().max(axis=None)),
    }


def print_row(row: dict) -> dict:
    print(json.dumps(row), flush=True)
    return row


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="*", choices=MODEL_NAMES, default=MODEL_NAMES)
    parser.add_argument(
        "--out", type=Path, default=Path(__file__).parents[1] / "results/pretrained_parity.json"
    )
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_path, torch.no_grad():
        directory = Path(temporary_path)
        files = write_images(directory / "images")
        imported = [
            print_row(compare_probabilities(saved_as, files, directory))
            for saved_as in SAVE_FUNCTIONS
        ]
        rows = [
            print_row(compare_logits(model, shape, directory))
            for model in arguments.models
            for shape in IMAGE_SHAPES
        ]
    result = {
        "tolerance": TOLERANCE,
        "passed": all(row["largest_difference"] <= TOLERANCE for row in rows + imported),
        "hardware": f"{platform.machine()} {jax.devices()[0].device_kind}",
        "versions": {package: importlib.metadata.version(package) for package in PACKAGES},
        "rows": rows,
        "imported_classifiers": imported,
    }
    write_json(arguments.out, result)
    return 0 if result["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
