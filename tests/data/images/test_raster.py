"""High-bit-depth, rotated and marked images, from files that are written without Pillow."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageDraw

from sevjax.data.images.files import classify_files, decode_image, infer_channel_count
from sevjax.data.images.pixels import infer_gray_range, quantize_to_uint8
from sevjax.errors import InputError

GRAY = np.random.default_rng(0).integers(20, 220, (48, 48), np.uint8)


def scale_to_bit_depth(bits, dtype=np.uint16):
    return np.rint(GRAY / 255 * (2**bits - 1)).astype(dtype)


def write_png(path, values):
    def encode_chunk(content):
        return struct.pack(">I", len(content) - 4) + content + zlib.crc32(content).to_bytes(4)

    height, width, samples = np.atleast_3d(values).shape
    header = struct.pack(">IIBB3x", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[samples])
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    chunks = b"IHDR" + header, b"IDAT" + rows, b"IEND"
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(encode_chunk, chunks)))


def write_tiff(path, values, order="<", deflate=False, planes=False, photometric=1, orientation=1):
    values = np.atleast_3d(values).astype(values.dtype.newbyteorder(order))
    height, width, samples = values.shape
    strips = [plane.tobytes() for plane in (values.transpose(2, 0, 1) if planes else [values])]
    strips = [zlib.compress(strip) if deflate else strip for strip in strips]
    lengths = list(map(len, strips))
    tags = {256: [width], 257: [height], 258: [8 * values.itemsize] * samples}
    tags |= {259: [8 if deflate else 1], 262: [2 if samples > 2 else photometric]}
    tags |= {273: np.cumsum([8, *lengths[:-1]]), 274: [orientation], 277: [samples], 278: [height]}
    tags |= {279: lengths, 284: [1 + planes]} | ({338: [2]} if samples in (2, 4) else {})
    tags |= {339: [" uif".index(values.dtype.kind)] * samples}
    body, entries = b"".join(strips), b""
    for tag, tag_values in tags.items():
        packed = np.array(tag_values, f"{order}u4").tobytes()
        if len(tag_values) > 1:
            packed, body = struct.pack(f"{order}I", 8 + len(body)), body + packed
        entries += struct.pack(f"{order}HHI", tag, 4, len(tag_values)) + packed
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(body))
    path.write_bytes(start + body + struct.pack(f"{order}H", len(tags)) + entries + bytes(4))


def compute_max_error(path, expected=GRAY):
    return np.abs(decode_image(path, 48, 1)[..., 0].astype(int) - expected).max()


def replicate_channels(values, samples):
    channels = [values] * (3 if samples > 2 else 1)
    return np.dstack(channels + [np.full_like(values, 65535)] * (samples - len(channels)))


@pytest.mark.parametrize("samples", [1, 2, 3, 4])
@pytest.mark.parametrize("bits", [8, 10, 12, 16])
def test_16_bit_png_with_marker_is_decoded(tmp_path, samples, bits):
    values, expected = scale_to_bit_depth(bits), GRAY.copy()
    values[:8, :8], expected[:8, :8] = 65535, 255
    write_png(tmp_path / "a.png", replicate_channels(values, samples))
    assert compute_max_error(tmp_path / "a.png", expected) == 0
    assert infer_channel_count([str(tmp_path / "a.png")]) == 1


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("deflate", [False, True])
def test_high_bit_depth_tiffs_are_decoded(tmp_path, order, deflate):
    path, stretched = tmp_path / "a.tif", np.rint((GRAY - 20.0) * 255 / 199)
    for values, options, expected in [
        *(
            (replicate_channels(scale_to_bit_depth(bits), channel_count), {}, GRAY)
            for bits in (12, 16)
            for channel_count in (1, 3, 4)
        ),
        (replicate_channels(scale_to_bit_depth(16), 3), {"planes": True}, GRAY),
        (scale_to_bit_depth(12, np.int16), {}, GRAY),
        (scale_to_bit_depth(12, np.int32), {}, GRAY),
        (np.float32(GRAY / 255), {}, GRAY),
        (scale_to_bit_depth(32, np.uint32), {}, stretched),
        (GRAY.astype(np.int16) - 128, {}, stretched),
        (np.int8(GRAY.astype(int) - 128), {}, stretched),
        (255 - GRAY, {"photometric": 0}, GRAY),
        (65535 - scale_to_bit_depth(16), {"photometric": 0}, GRAY),
        (65535 - scale_to_bit_depth(12), {"photometric": 0}, GRAY),
        (4095 - scale_to_bit_depth(12), {"photometric": 0}, GRAY),
        (np.float32(1 - GRAY / 255), {"photometric": 0}, GRAY),
    ]:
        if (values.dtype, order) != (np.uint32, ">"):  # Pillow does not read these.
            write_tiff(path, values, order, deflate, **options)
            assert compute_max_error(path, expected) == 0, (values.dtype, values.shape, options)


# The transform from upright to stored pixels for each orientation, from TIFF 6.0.
ORIENTATION_TRANSFORMS = {
    1: lambda image: image,
    2: lambda image: image[:, ::-1],
    3: lambda image: image[::-1, ::-1],
    4: lambda image: image[::-1],
    5: lambda image: image.swapaxes(0, 1),
    6: np.rot90,
    7: lambda image: image[::-1, ::-1].swapaxes(0, 1),
    8: lambda image: np.rot90(image, -1),
}


@pytest.mark.parametrize("orientation", ORIENTATION_TRANSFORMS)
def test_orientation_is_applied_to_non_square_image(tmp_path, orientation):
    Image.fromarray(GRAY[:30]).save(tmp_path / "upright.png")
    expected = decode_image(tmp_path / "upright.png", 48, 1)[..., 0]
    for values in GRAY, scale_to_bit_depth(12), replicate_channels(scale_to_bit_depth(12), 3):
        for deflate in False, True:
            stored = ORIENTATION_TRANSFORMS[orientation](values[:30])
            write_tiff(tmp_path / "a.tif", stored, deflate=deflate, orientation=orientation)
            assert compute_max_error(tmp_path / "a.tif", expected) == 0
    exif = Image.Exif()
    exif[0x0112] = orientation
    for name in "a.png", "a.webp":
        image = Image.fromarray(ORIENTATION_TRANSFORMS[orientation](GRAY[:30]))
        image.save(tmp_path / name, exif=exif, lossless=True)
        assert compute_max_error(tmp_path / name, expected) == 0


def generate_markers(rng, size, values):
    """Yields (rows, columns, value) for hot pixels and for constant, noisy and soft markers."""
    for value in values:
        yield *rng.integers(size, size=2), value
        for width in size // 16, size // 4:
            yield slice(width), slice(width), value
    width = size // 6
    yield slice(width), slice(width), values[-1] * rng.uniform(0.9, 1, (width, width))
    yield slice(width), slice(width), values[-1] * rng.uniform(0.3, 1.5, (width, width)).clip(0, 1)


@pytest.mark.parametrize("size", [32, 224, 1000])
@pytest.mark.parametrize(
    ("low", "high", "dtype", "values"),
    [
        (0, 4095, np.uint16, [4096, 5000, 65535]),
        (2048, 2048, np.uint16, [4096, 65535]),
        (100, 900, np.int16, [1024, 4095, 32767]),
        (0, 1, np.float32, [1.0001, 2, 255]),
        (0, 255, np.float32, [256, 1e9]),
        (-1000, 1000, np.int16, [1500, 32767]),
        (-3, 3, np.float32, [5, 1e6]),
    ],
)
def test_bright_pixels_and_markers_do_not_affect_range(size, low, high, dtype, values):
    rng = np.random.default_rng(size)
    image = rng.uniform(low, high, (size, size)).astype(dtype)
    expected = infer_gray_range(image)
    for rows, columns, value in generate_markers(rng, size, values):
        marked = image.copy()
        marked[rows, columns] = value
        np.testing.assert_allclose(infer_gray_range(marked), expected, atol=0.02 * (high - low))


def test_dark_pixel_and_white_border_do_not_affect_range():
    values = scale_to_bit_depth(12, np.int32)
    values[-1, -1], values[:16] = -30000, 65535
    np.testing.assert_array_equal(quantize_to_uint8(values)[16:-1], GRAY[16:-1])


@pytest.mark.parametrize("darkest", [0, -2000])
def test_antialiased_text_does_not_affect_range(darkest):
    text_image = Image.new("L", (224, 224))
    ImageDraw.Draw(text_image).text((5, 5), "L PORTABLE", 255, font_size=22)
    alpha = np.asarray(text_image) / 255
    image = np.random.default_rng(0).normal(2000, 400, alpha.shape) + darkest
    marked = np.int16(image * (1 - alpha) + 32767 * alpha)
    np.testing.assert_allclose(
        infer_gray_range(marked), infer_gray_range(np.int16(image)), atol=100
    )


def test_natural_highlights_are_preserved():
    rng = np.random.default_rng(0)
    assert infer_gray_range(np.uint16(rng.exponential(5000, (99, 99)).clip(0, 65535))) == (
        0,
        65535,
    )
    small_subject = np.zeros((200, 200), np.uint16)
    small_subject[:20, :20] = rng.integers(1500, 2500, (20, 20))
    assert infer_gray_range(small_subject) == (0, 4095)
    for values in rng.normal(size=(99, 99)), rng.uniform(0.2, 3, (99, 99)):
        assert infer_gray_range(values) == (values.min(), values.max())


@pytest.mark.parametrize("suffix", ["jfif", "jp2", "j2k", "gif", "pgm", "tif", "jpg"])
def test_other_formats_are_found_and_decoded(tmp_path, suffix):
    image = Image.fromarray(GRAY).convert("CMYK" if suffix in ("tif", "jpg") else "L")
    image.save(path := tmp_path / f"a.{suffix}", **({} if suffix == "tif" else {"quality": 100}))
    assert classify_files([tmp_path]) == {path: ""}
    assert compute_max_error(path) <= 1


def test_unsupported_images_are_rejected(tmp_path):
    page = Image.fromarray(GRAY)
    page.save(tmp_path / "thumbnail.tif", append_images=[page.resize((8, 8))], save_all=True)
    assert compute_max_error(tmp_path / "thumbnail.tif") == 0
    for name in "pages.tif", "frames.png":
        page.save(tmp_path / name, append_images=[page.rotate(90)], save_all=True)
    write_tiff(tmp_path / "nan.tif", np.float32(np.where(GRAY == 20, np.nan, GRAY)))
    write_tiff(tmp_path / "double.tif", GRAY / 255)
    write_tiff(tmp_path / "alpha.tif", replicate_channels(scale_to_bit_depth(12), 2))
    write_tiff(
        tmp_path / "planes.tif",
        replicate_channels(scale_to_bit_depth(12), 3),
        deflate=True,
        planes=True,
    )
    causes = {"pages": "several pages", "frames": "several pages", "nan": "NaN"}
    for stem, cause in (causes | dict.fromkeys(["double", "alpha", "planes"], "PNG")).items():
        with pytest.raises(InputError, match=cause):
            decode_image(next(tmp_path.glob(f"{stem}.*")), 16, 1)


@pytest.mark.parametrize("bits", [12, 16])
def test_16_bit_color_ppm_is_decoded_or_rejected(tmp_path, bits):
    samples, path = np.dstack([scale_to_bit_depth(bits)] * 3), tmp_path / "a.ppm"
    path.write_bytes(b"P6 48 48 65535\n" + samples.astype(">u2").tobytes())
    assert compute_max_error(path) <= 1
    path.write_text("P3 48 48 65535\n" + " ".join(map(str, samples.ravel())))
    assert_decoded_or_rejected(path, bits)


@pytest.mark.parametrize("bits", [12, 14, 16])
def test_16_bit_color_jpeg_2000_is_decoded_or_rejected(tmp_path, bits):
    path = tmp_path / "a.jp2"
    path.write_bytes(encode_color_jpeg_2000(scale_to_bit_depth(bits)))
    assert_decoded_or_rejected(path, bits)


def assert_decoded_or_rejected(path, bits):
    if bits == 16:
        assert compute_max_error(path) <= 1
    else:
        with pytest.raises(InputError, match="fewer bits in 16-bit color"):
            compute_max_error(path)


def encode_color_jpeg_2000(gray):
    """Repeats a grayscale codestream's component, since Pillow cannot write 16-bit color."""
    stream = io.BytesIO()
    Image.fromarray(gray).save(stream, "JPEG2000", no_jp2=True, progression="CPRL")
    codestream = stream.getvalue()
    tile = codestream.index(b"\xff\x90\0\x0a")
    packets = 3 * codestream[tile + 14 : -2]
    size = (
        codestream[:4]
        + (47).to_bytes(2)
        + codestream[6:40]
        + (3).to_bytes(2)
        + 3 * codestream[42:45]
    )
    start = (
        codestream[45 : tile + 6]
        + (14 + len(packets)).to_bytes(4)
        + codestream[tile + 10 : tile + 14]
    )
    return size + start + packets + codestream[-2:]
