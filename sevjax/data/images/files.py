"""Finds image files and decodes them to pixels, identically for training and prediction."""

import collections
import contextlib
import functools
import importlib
import os
import re
import sys
import threading
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pandas as pd
from PIL import Image

from sevjax.data.filesystem import map_lookups, walk_files
from sevjax.data.images.raster import TIFF_MAGIC_BYTES, open_raster, read_raster
from sevjax.errors import InputError

type PathLike = str | os.PathLike[str]

DICOM_SUFFIXES = (".dcm", ".dicom")
IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".j2k", ".jpx", ".bmp", ".tif", ".tiff"),
    *(".webp", ".avif", ".gif", ".pgm", ".ppm", ".pnm", *DICOM_SUFFIXES),
)
# Formats without a decoder. They are listed as images so that they are reported, not skipped.
UNSUPPORTED_IMAGE_SUFFIXES = (
    *(".heic", ".heif", ".jxl", ".jls", ".psd", ".tga", ".exr", ".dng"),
    *(".nii", ".nii.gz", ".nrrd", ".mha", ".mhd", ".svs", ".ndpi", ".dcm.gz"),
)
IMAGE_MAGIC_BYTES = (b"\x89PNG", b"\xff\xd8\xff", b"\0\0\0\x0cjP", *TIFF_MAGIC_BYTES)
HEADER_BYTES = 132
ACTIVATION_MAP_NAME = re.compile(r"\d+_.*_cam\.png")
GRAY_TOLERANCE = 8
# Integer-factor downsampling stops at twice the final size, where it still approximates filtering.
REDUCING_GAP = 2
MIN_NAMES_FOR_LISTING = 16
_PYDICOM_IMPORT_LOCK = threading.Lock()
_PARENT_OR_SUFFIX = rf"^.*[/\\]|({'|'.join('[.]' + suffix[1:] for suffix in IMAGE_SUFFIXES)})$"


def decode_image(path: PathLike | BinaryIO, size: int, channels: int) -> np.ndarray:
    """Returns an image file as uint8 [size, size, channels], upright and with bone as white.

    Raises:
      InputError: The file is missing or unreadable. The message starts with its path.
      ImportError: The decoder for the file's format cannot be imported.
    """
    name = os.fspath(path) if isinstance(path, str | os.PathLike) else path.name
    try:
        with open(name, "rb") if isinstance(path, str | os.PathLike) else path as stream:  # noqa: PTH123
            # DICOM is tested first, since its preamble is often a TIFF header.
            if _has_dicom_signature(name, stream.read(HEADER_BYTES)):
                import_pydicom()
                from sevjax.data.images.dicom import read_dicom

                return resize_image(read_dicom(stream), size, channels)
            return resize_image(read_raster(stream, REDUCING_GAP * size), size, channels)
    except ImportError:
        raise
    except Exception as error:  # Decoders raise many exception types on corrupt files.
        cause = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise InputError(f"{name}: {cause}") from error


@functools.cache
def import_pydicom() -> None:
    """Imports pydicom, which is slow to load. Call this before importing the DICOM decoder.

    pydicom imports python-gdcm, which mistakes any module or directory named `dl` or `DLFCN` for
    Python 2's module of that name. Those names are hidden for the duration of this import.
    """
    names = ("dl", "DLFCN")
    with _PYDICOM_IMPORT_LOCK:
        user_modules = {name: sys.modules[name] for name in names if name in sys.modules}
        sys.modules.update(dict.fromkeys(names))  # type: ignore[arg-type]
        try:
            importlib.import_module("pydicom")
        except Exception as error:
            raise ImportError(f"Cannot import pydicom to read DICOM files: {error}") from error
        finally:
            for name in names:
                del sys.modules[name]
            sys.modules.update(user_modules)


def resize_image(image: Image.Image, size: int, channels: int) -> np.ndarray:
    """Resizes an 8-bit `image` to uint8 [size, size, channels] with antialiased bilinear filtering.

    A non-square image is stretched. Cropping would remove the lung margins, where effusions and
    pneumothoraces appear, and padding would reveal the aspect ratio to the network.
    """
    mode = "L" if channels == 1 else "RGB"
    if image.mode != mode:
        image.info.pop("transparency", None)
        image = image.convert(mode)
    image = image.resize((size, size), Image.Resampling.BILINEAR, reducing_gap=REDUCING_GAP)
    return np.asarray(image).reshape(size, size, channels)


def is_image(path: PathLike) -> bool:
    """Tests the suffix, or else the content, since files exported from a PACS often lack one."""
    name = os.fspath(path).lower()
    if name.endswith(IMAGE_SUFFIXES):
        return True
    if name.endswith(("dicomdir", *UNSUPPORTED_IMAGE_SUFFIXES)):
        return False
    header = _read_header(path)
    return _has_dicom_signature(name, header) or header.startswith(IMAGE_MAGIC_BYTES)


def is_dicom(path: PathLike) -> bool:
    name = os.fspath(path)
    return name.lower().endswith(DICOM_SUFFIXES) or _has_dicom_signature(name, _read_header(path))


def find_images(paths: Iterable[PathLike]) -> list[Path]:
    """Returns the images among `paths`, searching directories recursively in name order."""
    return [file for file, skip_reason in classify_files(paths).items() if not skip_reason]


def classify_files(paths: Iterable[PathLike]) -> dict[Path, str]:
    """Maps each file in or under `paths` to the reason for skipping it, or to "" for an image.

    An explicitly named file counts as an image even if it is missing, so that decoding reports it.
    """
    skip_reasons: dict[Path, str] = {}
    for path in map(Path, paths):
        if not path.is_dir():
            skip_reasons[path] = _get_skip_reason(path, is_named=True)
            continue
        files = list(map(Path, walk_files(path)))
        reasons = map_lookups(_get_skip_reason, files)
        if all(reasons):
            raise InputError(f"{path} holds no PNG, JPEG or DICOM image. Check the path.")
        for file, reason in zip(files, reasons, strict=True):
            skip_reasons.setdefault(file, reason)
    return skip_reasons


def infer_channel_count(files: Sequence[str]) -> int:
    """Returns 3 if a sample of `files` has color, else 1. X-rays are often saved as gray RGB."""
    sampled = _sample_evenly(files, 1000)
    gray_flags = map_lookups(_is_stored_as_gray, sampled)
    candidates = [file for file, is_gray in zip(sampled, gray_flags, strict=True) if not is_gray]
    for file in _sample_evenly(candidates, 64):
        with contextlib.suppress(InputError):
            if np.ptp(decode_image(file, 64, 3), axis=-1).max() > GRAY_TOLERANCE:
                return 3
    return 1


def _has_dicom_signature(name: str, header: bytes) -> bool:
    return name.lower().endswith(DICOM_SUFFIXES) or header[128:] == b"DICM"


def _read_header(path: PathLike) -> bytes:
    """Returns a file's first bytes, or b"" if it cannot be read. Does not block on a pipe."""
    try:
        with open(path, "rb", 0, opener=lambda p, flags: os.open(p, flags | os.O_NONBLOCK)) as file:
            return file.read(HEADER_BYTES) or b""
    except (OSError, ValueError):
        return b""


def _get_skip_reason(file: Path, is_named: bool = False) -> str:
    if ACTIVATION_MAP_NAME.fullmatch(file.name):
        with contextlib.suppress(OSError, ValueError), file.open("rb") as stream:
            if open_raster(stream).info.get("Software", "").startswith("Matplotlib"):
                return "drawn by --pictures"
    if is_named or file.name.lower().endswith(UNSUPPORTED_IMAGE_SUFFIXES) or is_image(file):
        return ""
    return "not an image"


def _sample_evenly(files: Sequence[str], count: int) -> Sequence[str]:
    return files[:: len(files) // count + 1]


def _is_stored_as_gray(file: str) -> bool:
    try:
        with open(file, "rb") as stream:  # noqa: PTH123 - pathlib is slower.
            if not _has_dicom_signature(file, stream.read(HEADER_BYTES)):
                return Image.getmodebase(open_raster(stream).mode) == "L"
    except Exception:  # Decoding reports a bad file later.
        return False
    import_pydicom()
    from sevjax.data.images.dicom import read_dicom_tag

    return read_dicom_tag(file, "PhotometricInterpretation").startswith("MONOCHROME")


def make_image_keys(names: pd.Series) -> pd.Series:
    """Strips directory, suffix and case from `names`, so that converted images still match."""
    return names.str.lower().str.replace(_PARENT_OR_SUFFIX, "", regex=True)


def locate_images(root: Path, names: pd.Series) -> list[str]:
    """Returns the absolute path of each of `names`. The paths need not exist.

    A name is relative to `root` or `root/images`. A bare file name that is in neither is searched
    for under `root`, with any image suffix. A name with a directory is never searched for, since
    `cats/1.png` is not `dogs/1.png`.
    """
    paths = names.str.replace("\\", "/").tolist()
    files = _resolve_paths(root, paths)
    unresolved = [row for row, file in enumerate(files) if file is None and "/" not in paths[row]]
    files_by_key: dict[str, list[str]] = {}
    if unresolved:
        images = [file for file in walk_files(root) if file.lower().endswith(IMAGE_SUFFIXES)]
        keys = make_image_keys(pd.Series(images, dtype="str"))
        for file, key in zip(images, keys, strict=True):
            files_by_key.setdefault(key, []).append(file)
    for row, key in zip(unresolved, make_image_keys(names.iloc[unresolved]), strict=True):
        matches = files_by_key.get(key, [])
        matches = [file for file in matches if file.endswith(os.sep + paths[row])] or matches
        if len(matches) > 1 and len({Path(file).read_bytes() for file in matches}) > 1:
            raise InputError(
                f"{paths[row]!r} could be {matches[0]} or {matches[1]}. Add its directory in the "
                f"table, or move one of them out of {root}."
            )
        files[row] = matches[0] if matches else None
    return [file or str(root / path) for file, path in zip(files, paths, strict=True)]


def _resolve_paths(root: Path, paths: list[str]) -> list[str | None]:
    files: list[str | None] = [None] * len(paths)
    for parent in (str(root), str(root / "images")):
        rows = [row for row, file in enumerate(files) if file is None]
        # pathlib would dominate the run time on a table of 100,000 rows.
        joined = [os.path.normpath(os.path.join(parent, paths[row])) for row in rows]  # noqa: PTH118
        for row, path, is_file in zip(rows, joined, _check_files_exist(joined), strict=True):
            if is_file:
                files[row] = path
    return files


def _check_files_exist(paths: list[str]) -> list[bool]:
    """Applies `os.path.isfile`, with one listing per directory instead of a request per file."""
    counts = collections.Counter(path.rpartition(os.sep)[0] for path in paths)
    listed = [directory for directory, count in counts.items() if count >= MIN_NAMES_FOR_LISTING]
    listings = dict(zip(listed, map_lookups(_list_directory, listed), strict=True))

    def check_listing(path: str) -> bool | None:
        directory, _, name = path.rpartition(os.sep)
        if (listing := listings.get(directory)) is None:
            return None
        if (entry := listing.get(_normalize_file_name(name))) is None:
            return False
        return True if entry.name == name and entry.is_file(follow_symlinks=False) else None

    results = list(map(check_listing, paths))
    undecided = [path for path, result in zip(paths, results, strict=True) if result is None]
    stat_results = iter(map_lookups(os.path.isfile, undecided))
    return [next(stat_results) if result is None else result for result in results]


def _list_directory(directory: str) -> dict[str, os.DirEntry[str]] | None:
    """Returns the entries by normalized name, or None if `directory` cannot be listed."""
    try:
        with os.scandir(directory + os.sep) as entries:
            return {_normalize_file_name(entry.name): entry for entry in entries}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError):
        return None


def _normalize_file_name(name: str) -> str:
    """Removes the differences of case and Unicode form that some file systems ignore."""
    return unicodedata.normalize("NFC", name).casefold()
