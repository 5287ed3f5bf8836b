"""Reads DICOM images and tags, with limits on their decompressed size.

Stored values become display values as in DICOM PS3.3, C.11: rescale or modality lookup table (LUT),
then VOI LUT or window, then presentation LUT or inversion. Call `import_pydicom` before importing
this module.
"""

import io
import itertools
import math
import os
import subprocess
import zlib
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple, Self

import numpy as np
from PIL import Image
from pydicom import Dataset, FileMetaDataset, dcmread, filereader, uid
from pydicom.multival import MultiValue
from pydicom.pixels import apply_color_lut
from pydicom.tag import Tag
from tqdm import tqdm

from sevjax.data.images import pixels
from sevjax.data.images.dicom_codecs import decompress_pixels

PIXEL_TAGS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")

WINDOW_FUNCTIONS = ("LINEAR", "LINEAR_EXACT", "SIGMOID")
# Enhanced DICOM keeps its display tags in these sequences. Per-frame values take precedence.
FUNCTIONAL_GROUPS = ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence")

SYNTAX_TAG, FIRST_PIXEL_TAG = Tag("TransferSyntaxUID"), Tag("FloatPixelData")
MAX_DEFLATED_TAG_BYTES = 4_000_000
MAX_BYTES_PER_PIXEL = 8
INFLATE_LIMIT_MESSAGE = (
    f"it inflates to more than its pixels and {tqdm.format_sizeof(MAX_DEFLATED_TAG_BYTES, 'B')} "
    "of tags, which is the limit; save it without deflation"
)


def read_dicom(stream: BinaryIO) -> Image.Image:
    """Returns a single-frame DICOM file as an 8-bit image, with bone as white."""
    if _is_deflated(stream):
        dataset = _read_deflated(stream)
    else:
        stream.seek(0)
        dataset = dcmread(stream, defer_size="1 MB", force=True)
        _validate_single_frame(dataset)
    stored = _read_stored_pixels(dataset, stream.name)
    return Image.fromarray(_apply_display_transform(stored, dataset))


def read_dicom_tag(path: str | os.PathLike[str], keyword: str) -> str:
    """Returns the value of the tag `keyword`, or "" if it is absent or the file is unreadable."""
    try:
        tag = Tag(keyword)
        with open(path, "rb") as stream:  # noqa: PTH123 - pathlib is slower.
            if _is_deflated(stream):
                inflated = _inflate_stream(stream, MAX_DEFLATED_TAG_BYTES)
                dataset = _parse_tags(inflated, before=tag + 1)
            else:
                stream.seek(0)
                dataset = dcmread(stream, stop_before_pixels=True, specific_tags=[tag], force=True)
            return str(dataset.get(keyword) or "")
    except Exception:  # Decoding reports a corrupt file later.
        return ""


def _is_deflated(stream: BinaryIO) -> bool:
    """Tests the transfer syntax, consuming the header. pydicom would inflate without a limit."""
    stream.seek(0)
    filereader.read_preamble(stream, force=True)
    header = filereader.data_element_generator(stream, False, True, lambda tag, *_: tag >> 16 != 2)
    syntax = {element.tag: element.value for element in header}.get(SYNTAX_TAG)
    return isinstance(syntax, bytes) and uid.DeflatedExplicitVRLittleEndian.encode() in syntax


def _read_deflated(stream: BinaryIO) -> Dataset:
    """Inflates the tags first, and then at most the number of pixel bytes that they declare."""
    start = stream.tell()
    inflated = _inflate_stream(stream, MAX_DEFLATED_TAG_BYTES)
    try:
        dataset = _parse_tags(inflated, before=FIRST_PIXEL_TAG)
    finally:  # Tags that were truncated at the limit may or may not parse.
        if (pixels_start := inflated.tell()) >= MAX_DEFLATED_TAG_BYTES:
            raise ValueError(INFLATE_LIMIT_MESSAGE)
    _validate_single_frame(dataset)
    pixel_bytes = min(dataset.SamplesPerPixel * dataset.BitsAllocated / 8, MAX_BYTES_PER_PIXEL)
    limit = MAX_DEFLATED_TAG_BYTES + int(dataset.Rows * dataset.Columns * pixel_bytes)
    stream.seek(start)
    inflated = _inflate_stream(stream, limit)
    if inflated.seek(0, os.SEEK_END) >= limit:
        raise ValueError(INFLATE_LIMIT_MESSAGE)
    inflated.seek(pixels_start)
    for element in itertools.islice(filereader.data_element_generator(inflated, False, True), 1):
        dataset[element.tag] = element
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    return dataset


def _inflate_stream(stream: BinaryIO, limit: int) -> io.BytesIO:
    inflater, inflated = zlib.decompressobj(-zlib.MAX_WBITS), io.BytesIO()
    while inflated.tell() < limit and not inflater.eof and (block := stream.read(1 << 16)):
        inflated.write(inflater.decompress(block, limit - inflated.tell()))
    inflated.seek(0)
    return inflated


def _parse_tags(inflated: BinaryIO, before: int) -> Dataset:
    return filereader.read_dataset(inflated, False, True, stop_when=lambda tag, *_: tag >= before)


def _validate_single_frame(dataset: Dataset) -> None:
    if not (dataset.get("Rows") and dataset.get("Columns")):
        raise ValueError("not a DICOM image")
    pixels.validate_pixel_count(dataset.Columns, dataset.Rows)
    if (frame_count := _get_numeric_tag(dataset, "NumberOfFrames") or 1) > 1:
        raise ValueError(f"it holds {frame_count:.0f} frames; save one image per file")


def _read_stored_pixels(dataset: Dataset, path: str) -> np.ndarray:
    """Returns the single frame of `dataset`, read from `path`, as [H, W] or RGB [H, W, 3]."""
    if not any(tag in dataset for tag in PIXEL_TAGS):
        raise ValueError("it holds no pixels, or is truncated; export it again")
    if "TransferSyntaxUID" not in dataset.file_meta:  # Old files have no meta header.
        is_implicit, _ = dataset.original_encoding
        syntax = uid.ImplicitVRLittleEndian if is_implicit else uid.ExplicitVRLittleEndian
        dataset.file_meta.TransferSyntaxUID = syntax
    try:
        stored = decompress_pixels(dataset, path)
    except (RuntimeError, subprocess.SubprocessError) as error:
        raise ValueError(
            f"cannot decode its pixels ({dataset.file_meta.TransferSyntaxUID.name}); export it "
            "again, uncompressed"
        ) from error
    if stored.size > dataset.Rows * dataset.Columns * dataset.SamplesPerPixel:
        raise ValueError(f"it holds {len(stored)} frames; save one image per file")
    return stored


class _LookupTable(NamedTuple):
    """A lookup table that maps the value `first + i` to `entries[i]`."""

    first: int
    entries: np.ndarray

    @classmethod
    def from_tags(cls, item: Dataset, name: str, dataset: Dataset, is_signed: bool) -> Self:
        """Reads the tags `{name}Descriptor` and `{name}Data` of `item`."""
        data, descriptor = item.get(f"{name}Data"), item.get(f"{name}Descriptor")
        if data is None or np.size(descriptor) != 3:
            raise ValueError(f"its {name}Data or {name}Descriptor is missing; export it again")
        count, first = descriptor[0] % 2**16 or 2**16, descriptor[1]
        if isinstance(data, bytes):
            is_big_endian = dataset.original_encoding[1] is False
            entries = np.frombuffer(data, ">u2" if is_big_endian else "<u2").astype("<u2")
        else:
            entries = np.ravel(data).astype("<u2")
        if len(entries) < count and descriptor[2] <= 8:  # Two 8-bit entries per word.
            entries = entries.view(np.uint8)
        if len(entries) < count:
            raise ValueError(f"its {name}Data is truncated; export it again")
        return cls(_to_signed(first) if is_signed else first, entries[:count])

    @property
    def white_level(self) -> int:
        """The white level, inferred from the entries since files often overstate the bit depth."""
        return 2 ** max(8, int(pixels.estimate_robust_range(self.entries)[1]).bit_length()) - 1

    def look_up(self, values: np.ndarray) -> np.ndarray:
        indices = np.rint(values.astype(float)) - self.first
        return self.entries[indices.clip(0, len(self.entries) - 1).astype(np.intp)]


class _GrayValues(NamedTuple):
    """`values` that span `black` to `white`, or `white` to `black` if `is_reversed`."""

    values: np.ndarray
    black: float
    white: float
    is_reversed: bool = False


def _apply_display_transform(stored: np.ndarray, dataset: Dataset) -> np.ndarray:
    """Returns `stored` as uint8 [H, W], with bone white and padding black, or as [H, W, 3]."""
    if dataset.PhotometricInterpretation == "PALETTE COLOR":
        return _apply_palette(stored, dataset)
    if stored.ndim == 3:
        bits = dataset.BitsStored
        return pixels.quantize_to_uint8(
            stored, None if bits == 16 else pixels.infer_used_bit_depth(stored, bits)
        )
    pixels.validate_finite_pixels(stored)
    is_padding = _make_padding_predicate(dataset)
    # The transforms use float64, so they are applied to the range of values, not to every pixel.
    use_lookup = stored.itemsize <= 2
    values = np.arange(int(stored.min()), int(stored.max()) + 1) if use_lookup else stored
    gray = _apply_luts_and_window(values, dataset)
    if gray is None:
        foreground = stored[~is_padding(stored)] if is_padding else stored
        gray = _apply_default_range(values, foreground if foreground.size else stored, dataset)
    levels = _apply_presentation_transform(gray, dataset)
    if is_padding:
        levels[is_padding(values)] = 0
    if not use_lookup:
        return levels
    lookup = np.zeros(2**16, np.uint8)  # Negative values index from the end.
    lookup[values] = levels
    return lookup[stored]


def _apply_presentation_transform(gray: _GrayValues, dataset: Dataset) -> np.ndarray:
    """Returns `gray` as uint8 levels, after the presentation LUT and at most one inversion."""
    values, black, white, is_reversed = gray
    # These describe a single inversion: the standard requires INVERSE with MONOCHROME1.
    is_inverted = (
        dataset.PhotometricInterpretation == "MONOCHROME1"
        or _get_text_tag(dataset, "PresentationLUTShape") == "INVERSE"
    )
    if table := _read_first_lut(dataset.get("PresentationLUTSequence"), dataset, is_signed=False):
        curve = table.entries / table.white_level
        if curve[0] > curve[-1]:  # A descending LUT is an ascending one, then that same inversion.
            curve, is_inverted = 1 - curve, True
        if is_reversed:
            curve = 1 - curve[::-1]
        # The entries span the whole output range of the previous transform (C.11.6.1).
        inputs = np.linspace(0, 1, len(curve))
        fractions = (values.astype(float) - black) / (white - black or 1)
        values = np.interp(fractions, inputs, curve) * (white - black) + black
    levels = pixels.rescale_to_uint8(values, black, white)
    return 255 - levels if is_inverted != is_reversed else levels


def _get_numeric_tag(tags: Dataset, keyword: str) -> float | None:
    """Returns the first value of a numeric tag, or None if the tag is absent or empty."""
    try:
        value: Any = tags.get(keyword)
        if isinstance(value, MultiValue | list):
            value = value[0] if value else None
        if value is None or not str(value).strip():
            return None
        if math.isfinite(value := float(value)):
            return value
    except (TypeError, ValueError):
        pass
    raise ValueError(f"its {keyword} is not a number; correct that tag, or export it again")


def _get_text_tag(tags: Dataset, keyword: str) -> str:
    return str(tags.get(keyword) or "").strip().upper()


def _to_signed(value: int) -> int:
    """Reinterprets a 16-bit value as signed. Exporters often write negative ones as unsigned."""
    return value - 2**16 if value >= 2**15 else value


def _get_functional_group(dataset: Dataset, sequence: str) -> Dataset:
    """Returns the functional group item for `sequence`, or else the top-level `dataset`."""
    for groups in FUNCTIONAL_GROUPS:
        items = dataset[groups][0].get(sequence) if dataset.get(groups) else None
        if items and len(items[0]):
            return items[0]
    return dataset


def _get_rescale(dataset: Dataset) -> tuple[float, float]:
    tags = _get_functional_group(dataset, "PixelValueTransformationSequence")
    slope = _get_numeric_tag(tags, "RescaleSlope") or 1
    return slope, _get_numeric_tag(tags, "RescaleIntercept") or 0


def _has_value(item: Dataset, keyword: str) -> bool:
    """Tests the unparsed element, since pydicom cannot parse LUTData without a LUTDescriptor."""
    element = item.get_item(keyword, keep_deferred=True)
    return element is not None and bool(element.value)


def _read_first_lut(
    items: Any, dataset: Dataset, is_signed: bool, has_alternative: bool = False
) -> _LookupTable | None:
    """Returns the first of `items` that has LUTData, or None.

    A LUTDescriptor without LUTData is an error, unless the file `has_alternative` to the LUT.
    """
    for item in items or ():
        if _has_value(item, "LUTData"):
            if not _has_value(item, "LUTDescriptor"):
                raise ValueError("its LUTDescriptor is missing; export it again")
            return _LookupTable.from_tags(item, "LUT", dataset, is_signed)
    if not has_alternative and any(_has_value(item, "LUTDescriptor") for item in items or ()):
        raise ValueError("its LUTData is missing; export it again")
    return None


def _apply_luts_and_window(stored: np.ndarray, dataset: Dataset) -> _GrayValues | None:
    """Applies the file's LUTs or first window, or returns None if it has neither."""
    is_signed = dataset.get("PixelRepresentation") == 1
    slope, intercept = _get_rescale(dataset)
    modality = _read_first_lut(dataset.get("ModalityLUTSequence"), dataset, is_signed)
    values = modality.look_up(stored) if modality else stored.astype(float) * slope + intercept
    tags = _get_functional_group(dataset, "FrameVOILUTSequence")
    may_be_negative = not modality and (is_signed or min(slope, intercept) < 0)
    has_window = bool(_get_text_tag(tags, "WindowWidth"))
    if table := _read_first_lut(tags.get("VOILUTSequence"), dataset, may_be_negative, has_window):
        return _GrayValues(values=table.look_up(values), black=0, white=table.white_level)
    center = _get_numeric_tag(tags, "WindowCenter")
    width = _get_numeric_tag(tags, "WindowWidth") or 0
    # A width of zero means no window, and conversion to 8 bits often leaves a stale window.
    is_8_bit = dataset.get("BitsAllocated") == 8 and not modality and (slope, intercept) == (1, 0)
    if center is not None and width > 0 and not (is_8_bit and center > 255):
        function = _get_text_tag(tags, "VOILUTFunction") or "LINEAR"
        return _apply_window(values, center, width, function, dataset)
    return _GrayValues(values=values, black=0, white=modality.white_level) if modality else None


def _apply_window(
    values: np.ndarray, center: float, width: float, function: str, dataset: Dataset
) -> _GrayValues:
    if function not in WINDOW_FUNCTIONS:
        raise ValueError(
            f"its VOILUTFunction is {function!r}; set it to one of {', '.join(WINDOW_FUNCTIONS)}"
        )
    is_integer = "PixelData" in dataset and width >= 1
    if function == "LINEAR" and is_integer:  # LINEAR is defined on integers.
        center, width = center - 0.5, width - 1
    offsets = (values - center) / (width or 1e-9)
    output = (np.tanh(2 * offsets) + 1) / 2 if function == "SIGMOID" else (offsets + 0.5).clip(0, 1)
    # Map through the rescaled range of the stored bits, so that ties round as in pydicom.
    slope, intercept = _get_rescale(dataset)
    level_count = 2 ** (dataset.get("BitsStored") or 16)
    min_value = -level_count // 2 if dataset.get("PixelRepresentation") == 1 else 0
    black, white = (value * slope + intercept for value in (min_value, min_value + level_count - 1))
    return _GrayValues(values=output * (white - black) + black, black=black, white=white)


def _apply_default_range(values: np.ndarray, sample: np.ndarray, dataset: Dataset) -> _GrayValues:
    """Returns `values` with the range of the stored bits that `sample` uses, or else its own."""
    if dataset.get("PixelRepresentation") == 0 and dataset.get("BitsStored", 16) < 16:
        black, white = 0.0, 2.0 ** pixels.infer_used_bit_depth(sample, dataset.BitsStored) - 1
    else:
        black, white = pixels.infer_gray_range(sample)
    # A linear rescale changes the pixels and their range equally, so only its sign matters.
    is_reversed = _get_rescale(dataset)[0] < 0
    return _GrayValues(values=values, black=black, white=white, is_reversed=is_reversed)


def _make_padding_predicate(dataset: Dataset) -> Callable[[np.ndarray], np.ndarray] | None:
    """Returns a predicate for the stored values that are padding (C.7.5.1.1.2), or None."""
    prefix = next((kind for kind in ("Float", "DoubleFloat") if f"{kind}PixelData" in dataset), "")
    value = _get_numeric_tag(dataset, f"{prefix}PixelPaddingValue")
    if value is None:
        return None
    limit = _get_numeric_tag(dataset, f"{prefix}PixelPaddingRangeLimit")
    bounds = [value, value if limit is None else limit]
    if not prefix:
        is_signed = dataset.PixelRepresentation == 1
        bounds = [_to_signed(int(bound)) if is_signed else int(bound) % 2**16 for bound in bounds]
    return lambda values: (values >= min(bounds)) & (values <= max(bounds))


def _apply_palette(stored: np.ndarray, dataset: Dataset) -> np.ndarray:
    if "RedPaletteColorLookupTableData" not in dataset:  # The palette is segmented.
        return pixels.quantize_to_uint8(apply_color_lut(stored, dataset))
    names = [f"{color}PaletteColorLookupTable" for color in ("Red", "Green", "Blue")]
    is_signed = dataset.PixelRepresentation == 1
    tables = [_LookupTable.from_tags(dataset, name, dataset, is_signed) for name in names]
    bits = 8 if all(table.entries.max() < 2**8 for table in tables) else 16
    return pixels.quantize_to_uint8(np.dstack([table.look_up(stored) for table in tables]), bits)
