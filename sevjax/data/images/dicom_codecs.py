"""Decompresses the pixels of a DICOM file, and converts their color space to RGB exactly once.

Where a codestream and the tags disagree on the color space, the codestream takes precedence (DICOM
PS3.5, 8.2). Call `import_pydicom` before importing this module.
"""

import contextlib
import importlib.util
import io
import struct
import subprocess
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image
from pydicom import Dataset, dcmread, uid
from pydicom.encaps import generate_frames
from pydicom.pixels import convert_color_space, pixel_array

from sevjax.data.images.raster import JPEG_2000_MARKERS

JPEG_SYNTAXES = (*uid.JPEGTransferSyntaxes, *uid.JPEGLSTransferSyntaxes)
LOSSY_JPEG_SYNTAXES = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit)
PILLOW_JPEG_2000_SYNTAXES = (uid.JPEG2000Lossless, uid.JPEG2000)
# The start-of-frame markers of JPEG and JPEG-LS, whose segments hold the image size.
FRAME_MARKERS = (0xC0, 0xC1, 0xC2, 0xC3, 0xF7)
JFIF_MARKER, ADOBE_MARKER, CODING_STYLE_MARKER = 0xE0, 0xEE, 0x52
# A header ends at JPEG's start-of-scan marker, or at JPEG 2000's start-of-tile marker.
HEADER_END_MARKERS = (0xDA, 0x90)
END_OF_CODESTREAM = b"\xff\xd9"
# A JP2 color specification box that declares sYCC (T.800, I.5.3.3).
SYCC_BOX = b"colr\x01\0\0\0\0\0\x12"
YCBCR_TO_RGB = np.array([[1, 1, 1], [0, -0.344136, 1.772], [1.402, -0.714136, 0]], np.float32)
GDCM_TIMEOUT_SECONDS = 300
CODESTREAM_MESSAGE = "its JPEG data is corrupt or differs in size from its tags; export it again"


def decompress_pixels(dataset: Dataset, path: str) -> np.ndarray:
    """Returns the pixels of `dataset`, which was read from `path`, as [H, W] or RGB [H, W, 3].

    The decoder is selected explicitly, so that the result does not depend on installed plugins.
    """
    syntax = dataset.file_meta.TransferSyntaxUID
    if syntax in JPEG_SYNTAXES:
        return _decode_jpeg(dataset, path)
    if syntax in uid.JPEG2000TransferSyntaxes:
        return _decode_jpeg_2000(dataset, path)
    return _decode_with_pydicom(dataset, "pydicom" if syntax == uid.RLELossless else "")


def _decode_jpeg(dataset: Dataset, path: str) -> np.ndarray:
    jpeg, *extra_frames = generate_frames(dataset.PixelData, number_of_frames=1)
    segments = list(_iterate_segments(jpeg))
    frame_header = next((data for marker, data in segments if marker in FRAME_MARKERS), b"")
    # A JPEG whose shape differs from the tags could bypass the pixel limit.
    if frame_header[1:6] != struct.pack(">HHB", *_get_shape(dataset)):
        raise ValueError(CODESTREAM_MESSAGE)
    is_lossy = dataset.file_meta.TransferSyntaxUID in LOSSY_JPEG_SYNTAXES
    use_pillow = is_lossy and dataset.BitsStored <= 8
    if dataset.SamplesPerPixel != 3:
        return (
            pixel_array(dataset, decoding_plugin="pillow")
            if use_pillow
            else _decode_with_gdcm(path)
        )
    is_ycbcr = _is_jpeg_ycbcr(segments, frame_header, is_lossy)
    if is_ycbcr is None:
        is_ycbcr = _is_tagged_ycbcr(dataset)
    elif (
        is_ycbcr and not _is_tagged_ycbcr(dataset) and frame_header[0] > max(dataset.BitsStored, 8)
    ):
        # The encoder centered the chroma in its own precision, which decoding masks to BitsStored.
        raise ValueError("its JPEG precision exceeds its BitsStored; export it again, uncompressed")
    if not use_pillow:
        return _convert_to_rgb(_decode_with_gdcm(path), is_ycbcr, dataset.BitsStored)
    if extra_frames:
        raise ValueError(f"it holds {1 + len(extra_frames)} frames; save one image per file")
    try:
        image = Image.open(io.BytesIO(jpeg), formats=["JPEG"])
        # libjpeg and pydicom round differently. Stored runs depend on this choice between them.
        use_libjpeg = is_ycbcr and "adobe_transform" in image.info
        # The arguments are the output and source color spaces. Equal ones disable the conversion.
        image.tile[0] = image.tile[0]._replace(args=("RGB", "YCbCr" if use_libjpeg else "RGB"))
        image.load()
    except OSError as error:
        raise ValueError(CODESTREAM_MESSAGE) from error
    return _convert_to_rgb(np.asarray(image), is_ycbcr and not use_libjpeg, dataset.BitsStored)


def _is_jpeg_ycbcr(
    segments: list[tuple[int, bytes]], frame_header: bytes, is_lossy: bool
) -> bool | None:
    """Returns whether a JPEG's markers declare YCbCr, or None if they are absent or conflict."""
    component_ids, sampling_factors = frame_header[6::3], frame_header[7::3]
    declared = {
        data[11] != 0  # The transform flag.
        for marker, data in segments
        if marker == ADOBE_MARKER and data.startswith(b"Adobe") and len(data) > 11
    }
    if component_ids.upper() == b"RGB" and True not in declared:
        return False
    has_jfif = any(marker == JFIF_MARKER and data.startswith(b"JFIF") for marker, data in segments)
    is_subsampled = len(set(sampling_factors)) > 1  # Only chroma components are subsampled.
    # JFIF does not define lossless JPEG, whose encoders also write that marker for RGB.
    if is_lossy and (has_jfif or is_subsampled):
        declared.add(True)
    return declared.pop() if len(declared) == 1 else None


def _decode_jpeg_2000(dataset: Dataset, path: str) -> np.ndarray:
    """Decodes with Pillow, or else with GDCM, which needs a subprocess but accepts more files."""
    frame = next(generate_frames(dataset.PixelData, number_of_frames=1))
    start = max(frame.find(JPEG_2000_MARKERS), 0)  # JP2 boxes may precede the codestream.
    segments = dict(_iterate_segments(frame, start))
    # Both decoders invert the multiple component transform, which gives RGB.
    has_transform = segments.get(CODING_STYLE_MARKER, b"")[4:5] == b"\x01"
    has_sycc_box = SYCC_BOX in frame[:start]
    is_ycbcr = (has_sycc_box or _is_tagged_ycbcr(dataset)) and not has_transform
    if dataset.BitsStored <= 8 or dataset.SamplesPerPixel == 1:
        plugin = (
            "pillow" if dataset.file_meta.TransferSyntaxUID in PILLOW_JPEG_2000_SYNTAXES else ""
        )
        with contextlib.suppress(RuntimeError):
            samples = pixel_array(dataset, decoding_plugin=plugin, raw=True)
            # Pillow converts sYCC itself, whereas GDCM does not.
            return _convert_to_rgb(samples, is_ycbcr and not has_sycc_box, dataset.BitsStored)
    size_header = segments.get(JPEG_2000_MARKERS[-1], b"").ljust(36)
    right, bottom, left, top, component_count = struct.unpack_from(">2x4I16xH", size_header)
    # GDCM applies no pixel limit, and may decode part of a truncated codestream without an error.
    is_complete = END_OF_CODESTREAM in frame[frame.rfind(b"\xff\x90") :]
    if (bottom - top, right - left, component_count) != _get_shape(dataset) or not is_complete:
        raise ValueError(CODESTREAM_MESSAGE)
    return _convert_to_rgb(_decode_with_gdcm(path), is_ycbcr, dataset.BitsStored)


def _iterate_segments(codestream: bytes, start: int = 0) -> Iterator[tuple[int, bytes]]:
    """Yields the marker and data of each header segment of a JPEG, JPEG-LS or JPEG 2000 image."""
    offset = start + 2
    while offset + 4 <= len(codestream) and codestream[offset] == 0xFF:
        marker, length = struct.unpack_from(">xBH", codestream, offset)
        if marker in HEADER_END_MARKERS:
            return
        if marker == 0xFF:  # A fill byte.
            offset += 1
            continue
        yield marker, codestream[offset + 4 : offset + 2 + length]
        offset += 2 + length


def _get_shape(dataset: Dataset) -> tuple[int, int, int]:
    return dataset.Rows, dataset.Columns, dataset.SamplesPerPixel


def _is_tagged_ycbcr(dataset: Dataset) -> bool:
    return dataset.PhotometricInterpretation in ("YBR_FULL", "YBR_FULL_422")


def _convert_to_rgb(samples: np.ndarray, is_ycbcr: bool, bit_depth: int) -> np.ndarray:
    if not is_ycbcr:
        return samples
    if samples.dtype == np.uint8:
        return convert_color_space(samples, "YBR_FULL", "RGB")
    # pydicom converts only 8-bit samples.
    chroma_offset = 2 ** (bit_depth - 1)
    rgb = (samples - np.array([0, chroma_offset, chroma_offset], np.float32)) @ YCBCR_TO_RGB
    return np.rint(rgb).clip(0, 2**bit_depth - 1).astype(samples.dtype)


def _decode_with_pydicom(dataset: Dataset, plugin: str) -> np.ndarray:
    """Decodes pixels, including old files' left-aligned bits, which pydicom would mask off."""
    if (shift := (dataset.get("HighBit") or 0) + 1 - (dataset.get("BitsStored") or 64)) > 0:
        words = pixel_array(dataset, decoding_plugin=plugin, correct_unused_bits=False)
        if (words >> dataset.BitsStored).any():  # Otherwise HighBit is wrong.
            return words >> shift
    return pixel_array(dataset, decoding_plugin=plugin)


def _decode_with_gdcm(path: str) -> np.ndarray:
    """Returns samples in their stored color space. A subprocess isolates GDCM, which can abort."""
    package = importlib.util.find_spec("_gdcm")
    if package is None or package.origin is None:
        raise ImportError(f"{path}: its compression needs a decoder: pip install python-gdcm")
    converter = Path(package.origin).with_name("gdcmconv")
    command = [str(converter), "--raw", str(Path(path).absolute()), "/dev/stdout"]
    process = subprocess.run(command, capture_output=True, check=True, timeout=GDCM_TIMEOUT_SECONDS)
    if b"premature end" in process.stderr.lower():  # GDCM pads a truncated image with gray.
        raise RuntimeError("the JPEG data is truncated")
    converted = dcmread(io.BytesIO(process.stdout))
    if converted.file_meta.TransferSyntaxUID.is_compressed:
        raise RuntimeError("GDCM left the pixels compressed")
    return pixel_array(converted, raw=True)
