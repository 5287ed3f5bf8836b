"""Reads MNIST's four IDX files from `data.dir`, or downloads them."""

from pathlib import Path

import numpy as np
import pandas as pd

from sevjax.data.download import download_file
from sevjax.data.filesystem import require_file, resolve_data_path
from sevjax.data.images.idx import get_idx_patterns, read_idx, resize_gray_array
from sevjax.data.options import DataOptions
from sevjax.data.records import Records, one_hot
from sevjax.errors import InputError

URL = "https://storage.googleapis.com/cvdf-datasets/mnist/"
# The checksums that TensorFlow Datasets lists for this URL.
SHA256 = {
    "train-images-idx3": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    "train-labels-idx1": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    "t10k-images-idx3": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    "t10k-labels-idx1": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
}
SPLIT_PREFIXES = {"train": "train", "test": "t10k"}


def read(options: DataOptions) -> Records:
    tables, digits = [], []
    images: list[np.ndarray] = []
    for split, prefix in SPLIT_PREFIXES.items():
        image_file = _get_idx_file(options, prefix, "images")
        label_file = _get_idx_file(options, prefix, "labels")
        pixels, classes = read_idx(image_file, 3), read_idx(label_file, 1)
        if len(pixels) != len(classes):
            raise InputError(
                f"{image_file} has {len(pixels):,} images but {label_file} has {len(classes):,} "
                "labels. Fetch both again."
            )
        ids = [f"{split}_{row:05d}" for row in range(len(pixels))]
        tables.append(pd.DataFrame({"id": ids, "split": split, "file": str(image_file)}))
        images.extend(pixels)
        digits.append(classes)
    classes = np.concatenate(digits)
    labels = tuple(map(str, range(int(classes.max()) + 1)))
    return Records(
        origin=str(image_file.parent),
        table=pd.concat(tables),
        labels=labels,
        targets=one_hot(classes, len(labels)),
        multi_label=False,
        channels=1,
        credit="MNIST (LeCun, Cortes and Burges)",
        decode=lambda row, size, channels: resize_gray_array(images[row], size, channels),
    )


def _get_idx_file(options: DataOptions, prefix: str, content: str) -> Path:
    stem = f"{prefix}-{content}-idx{3 if content == 'images' else 1}"
    name = f"{stem}-ubyte.gz"
    if not options.dir:
        return download_file(URL + name, name, f"sha256:{SHA256[stem]}")
    root = resolve_data_path(options, "MNIST's four IDX files")
    directory = root if root.is_dir() else root.parent
    return require_file(directory, name, *get_idx_patterns(prefix, content))
