"""Reads PNG, JPEG, TIFF and other Pillow formats as a viewer would display them."""

import sys
from collections.abc import Callable
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, ImageFile, ImageOps, TiffImagePlugin, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from sevjax.data.images import pixels

# Formats whose decoders run no external program, unlike Pillow's EPS reader.
RASTER_FORMATS = ("PNG", "JPEG", "BMP", "WEBP", "JPEG2000", "GIF", "PPM", "AVIF")
TIFF_MAGIC_BYTES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
WHITE_IS_ZERO, BLACK_IS_ZERO = 0, 1
UNSIGNED, SIGNED = 1, 2
SEPARATE_PLANES = 2
MAX_THUMBNAIL_COUNT = 32
# The markers that start a JPEG 2000 codestream, and the offset of its bit depth (T.800, A.5).
JPEG_2000_MARKERS, JPEG_2000_DEPTH_OFFSET = b"\xff\x4f\xff\x51", 38
JPEG_2000_HEADER_BYTES = 1 << 20
# libtiff returns native byte order, whereas Pillow expects the file's order for these raw modes.
NATIVE_RAW_MODES = {"I;16BS": "I;16NS", "I;32BS": "I;32NS", "F;32BF": "F;32NF"}


class _TiffImage(TiffImagePlugin.TiffImageFile):
    """A TIFF reader that keeps WhiteIsZero pixels above 8 bits as stored. Pillow rejects some."""

    is_inverted = False

    def _setup(self) -> None:
        tags = self.tag_v2
        is_high_depth = tags.get(Tag.BitsPerSample, (1,))[0] > 8
        if is_high_depth and tags.get(Tag.PhotometricInterpretation) == WHITE_IS_ZERO:
            tags[Tag.PhotometricInterpretation] = BLACK_IS_ZERO
            self.is_inverted = True
        super()._setup()


def open_raster(stream: BinaryIO) -> ImageFile.ImageFile:
    """Reads only the header. It takes a stream, since Pillow mis-maps a rotated TIFF file."""
    stream.seek(0)
    if stream.read(4) in TIFF_MAGIC_BYTES:
        stream.seek(0)
        try:
            return _TiffImage(stream)
        except SyntaxError as error:
            raise ValueError(
                "this TIFF is corrupt, or has an unsupported pixel format such as 64-bit float or "
                "16-bit gray with alpha; save it as a 16-bit PNG"
            ) from error
    try:
        image = Image.open(stream, formats=RASTER_FORMATS)
    except UnidentifiedImageError:
        raise ValueError("not a PNG, JPEG or DICOM image; convert it to one") from None
    except Image.DecompressionBombError:  # Pillow's limit is higher than MAX_PIXELS.
        raise ValueError(f"its size {pixels.PIXEL_LIMIT_MESSAGE}") from None
    # A binary 16-bit PPM is read with the raw decoder, since the PPM decoder rounds it to 8 bits.
    if image.format == "PPM" and image.tile[0][::3] == ("ppm", ("RGB", 2**16 - 1)):
        image.tile[0] = image.tile[0]._replace(codec_name="raw", args="RGB;16B")
    return image


def read_raster(stream: BinaryIO, min_size: int) -> Image.Image:
    """Returns an upright 8-bit image. A JPEG may be downscaled, to no less than `min_size`."""
    image = open_raster(stream)
    pixels.validate_pixel_count(*image.size)
    _validate_frame_count(image)
    tags: Any = image.tag_v2 if isinstance(image, _TiffImage) else {}
    bits = tags.get(Tag.BitsPerSample, (0,))[0]
    if len(image.getbands()) > 1 and (bits == 16 or _has_16_bit_samples(image, stream)):
        return _quantize_color(image, stream)
    if tags and image.tile[0].codec_name == "libtiff":
        _change_raw_mode(image, lambda mode: NATIVE_RAW_MODES.get(mode, mode))
    image.draft(None, (min_size, min_size))
    ImageOps.exif_transpose(image, in_place=True)
    sample_format = tags.get(Tag.SampleFormat, (UNSIGNED,))[0]
    if not image.mode.startswith(("I", "F")) and sample_format != SIGNED:
        return image
    values = np.asarray(image)
    if bits in (8, 32) and sample_format in (UNSIGNED, SIGNED):  # Pillow ignores their sign.
        values = values.view(f"{'i' if sample_format == SIGNED else 'u'}{bits // 8}")
    return Image.fromarray(_quantize_gray(values, bits, getattr(image, "is_inverted", False)))


def _has_16_bit_samples(image: ImageFile.ImageFile, stream: BinaryIO) -> bool:
    """Tests the bit depth of formats other than TIFF, which declares it in a tag."""
    if image.format == "JPEG2000":
        stream.seek(0)
        _, _, header = stream.read(JPEG_2000_HEADER_BYTES).partition(JPEG_2000_MARKERS)
        return header[JPEG_2000_DEPTH_OFFSET:][:1] == bytes([16 - 1])
    if image.format not in ("PNG", "PPM"):
        return False
    layout = image.tile[0].args
    return str(layout).endswith(";16B") or layout == ("RGB", 2**16 - 1)


def _validate_frame_count(image: ImageFile.ImageFile) -> None:
    """Rejects further frames, except thumbnails and the previews that cameras add to a JPEG."""
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        return
    width = image.width
    for frame in range(1, MAX_THUMBNAIL_COUNT):
        try:
            image.seek(frame)
        except EOFError:
            image.seek(0)
            return
        if image.width > (width + 1) // 2:
            break
    raise ValueError("it holds several pages or frames; save one image per file")


def _quantize_gray(values: np.ndarray, bits: int, is_inverted: bool) -> np.ndarray:
    if is_inverted and bits == 16 and pixels.estimate_robust_range(values)[0] >= 2**16 - 2**14:
        return pixels.quantize_to_uint8(2**16 - 1 - values)  # Fewer bits, inverted about 65535.
    levels = pixels.quantize_to_uint8(values, 12 if bits == 12 else None)
    return 255 - levels if is_inverted else levels


def _quantize_color(image: ImageFile.ImageFile, stream: BinaryIO) -> Image.Image:
    """Converts 16-bit color to 8 bits. Pillow keeps the high byte, too little for 12-bit data."""
    if image.tile[0].codec_name in ("jpeg2k", "ppm_plain"):  # These expose only the high byte.
        high_bytes = np.asarray(image.convert("RGB"))  # 14-bit white rounds up to 64.
        if high_bytes.any() and pixels.estimate_robust_range(high_bytes)[1] <= 64:
            raise ValueError("it uses fewer bits in 16-bit color than it declares; save it as PNG")
        return image
    tags: Any = image.tag_v2 if isinstance(image, _TiffImage) else {}
    has_planes = tags.get(Tag.PlanarConfiguration) == SEPARATE_PLANES
    is_compressed = image.tile[0].codec_name == "libtiff"
    high_bytes = _read_sample_bytes(image, low=False)
    sampled = pixels.sample_pixels(high_bytes)
    bright_fraction = np.mean((sampled >= 64) & (sampled < 255))
    if image.mode == "CMYK" or bright_fraction > 2 * pixels.MARKER_FRACTION:
        return image  # The image uses the full 16-bit range.
    if has_planes and is_compressed:
        raise ValueError("its compressed 16-bit color planes cannot be read; save it as a PNG")
    values = high_bytes.astype(np.uint16) << 8 | _read_sample_bytes(open_raster(stream), low=True)
    black, white = pixels.infer_gray_range(values)
    if white == 2**16 - 1:
        return image
    return Image.fromarray(pixels.rescale_to_uint8(values, black, white))


def _read_sample_bytes(image: ImageFile.ImageFile, low: bool) -> np.ndarray:
    """Returns one byte per 16-bit sample as [H, W, 3]. `low` swaps the byte order."""
    is_gray = image.tile[0].args == "LA;16B"
    is_little_endian = isinstance(image, _TiffImage) and image.tag_v2.prefix == b"II"
    if image.tile[0].codec_name == "libtiff":
        is_little_endian = sys.byteorder == "little"
    order = "L" if is_little_endian != low else "B"
    if not is_gray:
        _change_raw_mode(image, lambda mode: f"{mode.partition(';')[0]};16{order}")
    elif low:
        _change_raw_mode(image, lambda _: "RGBA")  # The low gray byte is the second of four.
    ImageOps.exif_transpose(image, in_place=True)
    return np.asarray(image)[..., [1, 1, 1] if is_gray else slice(3)]


def _change_raw_mode(image: ImageFile.ImageFile, transform: Callable[[str], str]) -> None:
    """Applies `transform` to each tile's raw mode, which tells Pillow how to unpack its bytes."""
    for index, tile in enumerate(image.tile):
        args: Any = tile.args
        changed = transform(args) if isinstance(args, str) else (transform(args[0]), *args[1:])
        image.tile[index] = tile._replace(args=changed)
