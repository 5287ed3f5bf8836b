"""Reads MedMNIST's ChestMNIST archives from `data.dir`, or downloads them."""

import contextlib
import shutil
import tempfile
import threading
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from sevjax.data.download import download_file
from sevjax.data.filesystem import require_file, resolve_data_path
from sevjax.data.images.idx import resize_gray_array
from sevjax.data.options import DataOptions
from sevjax.data.records import Records
from sevjax.data.sources import chestxray14
from sevjax.errors import InputError
from sevjax.files.storage import get_cache_directory

URL = "https://zenodo.org/records/10519652/files/{name}?download=1"
# The file name and MD5 for each image size, from the medmnist package (3.0.2).
ARCHIVES = {
    28: ("chestmnist.npz", "02c8a6516a18b556561a56cbdd36c4a8"),
    64: ("chestmnist_64.npz", "9de6cd0b934ebb5b7426cfba5efbae16"),
    128: ("chestmnist_128.npz", "db107e5590b27930b62dbaf558aebee3"),
    224: ("chestmnist_224.npz", "45bd33e6f06c3e8cdb481c74a89152aa"),
}
SPLIT_PREFIXES = {"train": "train", "validation": "val", "test": "test"}
EXPECTED_FILE = "chestmnist.npz or chestmnist_SIZE.npz"


def read(options: DataOptions) -> Records:
    if options.split != "official":
        raise InputError("ChestMNIST has no patient ids to split by. Leave data.split at official.")
    path = _select_archive(options)
    with _translate_archive_errors(path), zipfile.ZipFile(path) as archive:
        labels = {}
        for prefix in SPLIT_PREFIXES.values():
            with archive.open(f"{prefix}_labels.npy") as member:
                labels[prefix] = np.lib.format.read_array(member, allow_pickle=False)
        targets = np.concatenate(list(labels.values())).astype(np.float32)
        if targets.shape[1:] != (len(chestxray14.LABELS),) or not np.isin(targets, (0, 1)).all():
            raise ValueError("its labels are not 14 binary values per image")
    locations = [(prefix, row) for prefix in labels for row in range(len(labels[prefix]))]
    unpacked: dict[str, np.ndarray] = {}
    lock = threading.Lock()

    def decode_row(row: int, size: int, channels: int) -> np.ndarray:
        prefix, index = locations[row]
        with lock:
            if prefix not in unpacked:
                unpacked[prefix] = _unpack_images(path, prefix, len(labels[prefix]))
        return resize_gray_array(unpacked[prefix][index], size, channels)

    table = {
        "id": [f"{prefix}_{row:05d}" for prefix, row in locations],
        "split": np.repeat(list(SPLIT_PREFIXES), list(map(len, labels.values()))),
        "file": str(path),
    }
    return Records(
        origin=str(path),
        table=pd.DataFrame(table),
        labels=chestxray14.LABELS,
        targets=targets,
        multi_label=True,
        channels=1,
        hierarchy="chestxray14",
        credit=f"MedMNIST's ChestMNIST (CC BY 4.0), from {chestxray14.CREDIT}",
        decode=decode_row,
    )


def _select_archive(options: DataOptions) -> Path:
    """Returns the smallest archive with at least `data.image_size` pixels, or else the largest."""
    requested = options.image_size
    sizes = sorted(ARCHIVES, key=lambda size: (size < requested, abs(size - requested)))
    if options.dir:
        names = [ARCHIVES[size][0] for size in sizes]
        root = resolve_data_path(options, EXPECTED_FILE)
        return require_file(root, EXPECTED_FILE, *names, "chestmnist*.npz")
    name, md5 = ARCHIVES[sizes[0]]
    return download_file(URL.format(name=name), name, f"md5:{md5}")


def _unpack_images(path: Path, prefix: str, image_count: int) -> np.ndarray:
    """Memory-maps one split's images through a temporary file, since they can be 4 GB."""
    with (
        _translate_archive_errors(path),
        zipfile.ZipFile(path) as archive,
        archive.open(f"{prefix}_images.npy") as member,
        tempfile.TemporaryFile(dir=get_cache_directory()) as file,
    ):
        np.lib.format.read_magic(member)
        shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(member)
        if len(shape) != 3 or shape[0] != image_count or dtype != np.uint8:
            raise ValueError(f"{prefix}_images is {dtype} {shape}, not {image_count} gray images")
        shutil.copyfileobj(member, file)
        file.flush()
        return np.memmap(file, np.uint8, "r", shape=shape, order="F" if is_fortran else "C")


@contextlib.contextmanager
def _translate_archive_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is not a ChestMNIST file: {error}. Fetch it again.") from error
