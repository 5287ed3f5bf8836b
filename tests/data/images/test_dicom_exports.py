"""DICOM files whose tags are redundant, overstated or contradicted by their codestream."""

import importlib.util
import io
import struct
import subprocess
from pathlib import Path

import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import uid
from pydicom.data import get_testdata_file
from pydicom.encaps import encapsulate, generate_frames
from pydicom.pixels import pixel_array

from sevjax.data.images import cache
from sevjax.data.images.files import decode_image
from sevjax.errors import InputError

GRAY = np.random.default_rng(0).integers(20, 220, (32, 32), np.uint8)
RGB = np.random.default_rng(1).integers(20, 220, (32, 32, 3), np.uint8)
YCBCR = np.asarray(Image.fromarray(RGB).convert("YCbCr"))
RAMP = np.arange(4096)
WINDOW = {"WindowCenter": 2048, "WindowWidth": 4096}
JFIF = b"\xff\xe0\0\x10JFIF\0\1\1\0\0\1\0\1\0\0"
ADOBE_RGB, ADOBE_YCBCR = (b"\xff\xee\0\x0eAdobe\0\x64\0\0\0\0" + flag for flag in (b"\0", b"\1"))


def scale_to_bit_depth(levels, bits):
    return np.rint(levels / 255 * (2**bits - 1)).astype(np.uint16)


def make_item(**tags):
    item = pydicom.Dataset()
    for keyword, value in tags.items():
        item.add_new(keyword, {"LUTDescriptor": "US", "LUTData": "OW"}.get(keyword, "LO"), value)
    return item


def make_lut(entries, bits=12):
    data = np.rint(entries).astype("<u2").tobytes()
    return make_item(LUTDescriptor=[len(entries), 0, bits], LUTData=data)


def save_dicom(path, stored, photometric="MONOCHROME2", bits=12, syntax=None, frame=None, **tags):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(stored, "RGB" if stored.ndim == 3 else photometric, bits)
    dataset.update(tags | {"PhotometricInterpretation": photometric})
    dataset.file_meta.TransferSyntaxUID = syntax or uid.ExplicitVRLittleEndian
    if frame:
        dataset.PixelData = encapsulate([frame])
        dataset["PixelData"].VR = "OB"
    dataset.save_as(path, enforce_file_format=True)
    return path


def compute_max_error(path, expected=GRAY):
    expected = np.atleast_3d(expected)
    return np.abs(decode_image(path, len(expected), expected.shape[2]).astype(int) - expected).max()


def encode_image(samples, image_format, mode="RGB", **options):
    stream = io.BytesIO()
    Image.frombytes(mode, (32, 32), samples.tobytes()).save(stream, image_format, **options)
    return stream.getvalue()


def encode_jpeg(samples, markers, component_ids):
    """Returns a JPEG that stores `samples` without a color conversion."""
    jpeg = encode_image(samples, "JPEG", keep_rgb=True, quality=100)
    jpeg = bytearray(jpeg.replace(ADOBE_RGB, markers))
    frame_offset, scan_offset = jpeg.index(b"\xff\xc0"), jpeg.index(b"\xff\xda")
    jpeg[frame_offset + 10 : frame_offset + 19 : 3] = component_ids
    jpeg[scan_offset + 5 : scan_offset + 11 : 2] = component_ids
    return bytes(jpeg)


def compress_with_gdcm(path, *flags):
    converter = Path(importlib.util.find_spec("_gdcm").origin).with_name("gdcmconv")
    subprocess.run([converter, *flags, path, path.with_name("compressed.dcm")], check=True)
    return path.with_name("compressed.dcm")


@pytest.mark.parametrize("photometric", ["RGB", "YBR_FULL", "YBR_FULL_422"])
@pytest.mark.parametrize(
    ("color_space", "markers", "component_ids"),
    [
        ("YCbCr", ADOBE_YCBCR, b"\1\2\3"),
        ("YCbCr", JFIF + ADOBE_YCBCR, b"\1\2\3"),
        ("YCbCr", JFIF, b"\1\2\3"),
        ("RGB", ADOBE_RGB, b"\0\1\2"),
        ("RGB", ADOBE_RGB, b"RGB"),
        ("RGB", JFIF + ADOBE_RGB, b"RGB"),
        ("RGB", b"", b"RGB"),
        ("RGB", b"", b"rgb"),
        ("as tagged", b"", b"\1\2\3"),
        ("as tagged", JFIF + ADOBE_RGB, b"\1\2\3"),
    ],
    ids=str,
)
def test_jpeg_is_converted_to_rgb_once(tmp_path, photometric, color_space, markers, component_ids):
    is_rgb = (photometric if color_space == "as tagged" else color_space) == "RGB"
    jpeg = encode_jpeg(RGB if is_rgb else YCBCR, markers, component_ids)
    path = save_dicom(tmp_path / "a.dcm", RGB, photometric, 8, uid.JPEGBaseline8Bit, jpeg)
    assert compute_max_error(path, RGB) <= 5


@pytest.mark.parametrize(("photometric", "markers"), [("YBR_FULL_422", JFIF), ("RGB", ADOBE_YCBCR)])
def test_previously_correct_jpeg_matches_pydicom_exactly(tmp_path, photometric, markers):
    jpeg = encode_image(RGB, "JPEG", subsampling="4:2:2").replace(JFIF, markers)
    path = save_dicom(tmp_path / "a.dcm", RGB, photometric, 8, uid.JPEGBaseline8Bit, jpeg)
    assert compute_max_error(path, pixel_array(path, decoding_plugin="pillow")) == 0


def test_subsampled_jpeg_tagged_as_rgb_is_converted(tmp_path):
    expected = np.full((32, 32, 3), [200, 40, 90], np.uint8)
    jpeg = encode_image(expected, "JPEG", subsampling="4:2:0").replace(JFIF, b"")
    path = save_dicom(tmp_path / "a.dcm", expected, "RGB", 8, uid.JPEGBaseline8Bit, jpeg)
    assert compute_max_error(path, expected) <= 2


def test_truncated_color_jpeg_raises(tmp_path):
    jpeg = encode_image(RGB, "JPEG")[:-100]
    path = save_dicom(tmp_path / "a.dcm", RGB, "YBR_FULL_422", 8, uid.JPEGBaseline8Bit, jpeg)
    with pytest.raises(InputError, match="export it again"):
        decode_image(path, 32, 3)


@pytest.mark.parametrize("codec", ["--jpeg", "--jpegls", "--j2k"])
@pytest.mark.parametrize("photometric", ["RGB", "YBR_FULL"])
def test_lossless_color_from_gdcm_is_decoded(tmp_path, codec, photometric):
    path = save_dicom(tmp_path / "a.dcm", RGB if photometric == "RGB" else YCBCR, photometric, 8)
    assert compute_max_error(compress_with_gdcm(path, codec), RGB) <= 3


def test_12_bit_rgb_encoded_as_16_bit_ycbcr_raises(tmp_path):
    path = save_dicom(tmp_path / "a.dcm", scale_to_bit_depth(RGB, 12), "RGB")
    with pytest.raises(InputError, match="precision exceeds its BitsStored"):
        decode_image(compress_with_gdcm(path, "--jpeg", "--lossy", "-q", "100"), 32, 3)


def test_12_bit_ycbcr_jpeg_is_converted_to_rgb(tmp_path):
    red, green, blue = np.moveaxis(scale_to_bit_depth(RGB, 12).astype(float), 2, 0)
    luma = 0.299 * red + 0.587 * green + 0.114 * blue
    stored = np.dstack([luma, (blue - luma) / 1.772 + 2048, (red - luma) / 1.402 + 2048])
    path = save_dicom(tmp_path / "a.dcm", np.rint(stored).astype(np.uint16), "YBR_FULL")
    assert compute_max_error(compress_with_gdcm(path, "--jpeg"), RGB) == 0


@pytest.mark.parametrize(("photometric", "markers"), [("YBR_FULL", ADOBE_RGB), ("RGB", JFIF)])
def test_lossless_rgb_jpeg_is_not_converted(tmp_path, photometric, markers):
    dataset = pydicom.dcmread(
        compress_with_gdcm(save_dicom(tmp_path / "a.dcm", RGB, "RGB", 8), "--jpeg")
    )
    jpeg = next(generate_frames(dataset.PixelData, number_of_frames=1)).replace(ADOBE_RGB, markers)
    path = save_dicom(tmp_path / "a.dcm", RGB, photometric, 8, uid.JPEGLosslessSV1, jpeg)
    assert compute_max_error(path, RGB) == 0


@pytest.mark.parametrize("photometric", ["RGB", "YBR_RCT", "YBR_FULL"])
@pytest.mark.parametrize(
    ("samples", "options"), [(RGB, {"mct": 1, "no_jp2": True}), (YCBCR, {"mode": "YCbCr"})]
)
def test_jpeg_2000_is_converted_to_rgb_once(tmp_path, photometric, samples, options):
    frame = encode_image(samples, "JPEG2000", **options)
    path = save_dicom(tmp_path / "a.dcm", RGB, photometric, 8, uid.JPEG2000Lossless, frame)
    assert compute_max_error(path, RGB) <= 3


def encode_jp2_with_wrong_header(samples, **options):
    """Returns a JP2 file whose `ihdr` box, unlike its codestream, declares one component."""
    header = b"ihdr" + struct.pack(">II", 32, 32)
    return encode_image(samples, "JPEG2000", **options).replace(header + b"\0\3", header + b"\0\1")


@pytest.mark.parametrize(
    ("samples", "options", "tolerance"), [(RGB, {"mct": 1}, 0), (YCBCR, {"mode": "YCbCr"}, 3)]
)
def test_jpeg_2000_that_pillow_rejects_is_decoded(tmp_path, samples, options, tolerance):
    frame = encode_jp2_with_wrong_header(samples, **options)
    with pytest.raises(OSError, match="broken data stream"):
        Image.open(io.BytesIO(frame)).load()
    path = save_dicom(tmp_path / "a.dcm", RGB, "RGB", 8, uid.JPEG2000Lossless, frame)
    assert compute_max_error(path, RGB) <= tolerance


def test_bundled_jpeg_2000_has_the_colors_that_its_text_names():
    """The image shows the words "red", "green" and "blue", from top to bottom, on gray."""
    image = decode_image(get_testdata_file("GDCMJ2K_TextGBR.dcm", download=False), 400, 3)
    for word, color in zip(np.split(image, [120, 230]), 255 * np.eye(3), strict=True):
        colors, counts = np.unique(word.reshape(-1, 3), axis=0, return_counts=True)
        np.testing.assert_array_equal(colors[np.argsort(counts)[-2:]], [color, [128] * 3])


@pytest.mark.parametrize(("byte_count", "row_count"), [(-200, 32), (20, 32), (None, 16)])
def test_truncated_or_oversized_jpeg_2000_raises(tmp_path, byte_count, row_count):
    frame = encode_jp2_with_wrong_header(RGB)[:byte_count]
    path = save_dicom(tmp_path / "a.dcm", RGB[:row_count], "RGB", 8, uid.JPEG2000Lossless, frame)
    with pytest.raises(InputError, match="corrupt or differs in size"):
        decode_image(path, 32, 3)


@pytest.mark.parametrize("lut", [make_lut(RAMP[::-1]), make_lut(np.arange(256)[::-1] * 257, 16)])
@pytest.mark.parametrize(
    "tags", [{}, WINDOW, {"photometric": "MONOCHROME1"}, {"PresentationLUTShape": "INVERSE"}]
)
def test_descending_presentation_lut_inverts_once(tmp_path, lut, tags):
    stored = scale_to_bit_depth(255 - GRAY, 12)
    path = save_dicom(tmp_path / "a.dcm", stored, PresentationLUTSequence=[lut], **tags)
    assert compute_max_error(path) == 0


@pytest.mark.parametrize("slope", [1, -1])
@pytest.mark.parametrize("is_descending", [False, True])
def test_presentation_lut_curve_is_applied_before_quantization(tmp_path, slope, is_descending):
    entries = 4095 * np.sqrt(RAMP / 4095)[:: -1 if is_descending else 1]
    stored = np.arange(0, 4096, 4, np.uint16).reshape(32, 32)
    tags = {"PresentationLUTSequence": [make_lut(entries)], "RescaleSlope": slope}
    expected = entries[stored if slope > 0 else 4095 - stored] / 4095 * 255
    assert compute_max_error(save_dicom(tmp_path / "a.dcm", stored, **tags), expected) < 0.54


@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2"])
@pytest.mark.parametrize("item", [make_lut(RAMP), make_item(LUTDescriptor=None, LUTData=None)])
def test_identity_or_empty_presentation_lut_has_no_effect(tmp_path, photometric, item):
    stored = np.arange(1024, dtype=np.uint16).reshape(32, 32)
    tags = {"photometric": photometric, "WindowCenter": 500, "WindowWidth": 511}
    expected = decode_image(save_dicom(tmp_path / "a.dcm", stored, **tags), 32, 1)
    path = save_dicom(tmp_path / "a.dcm", stored, PresentationLUTSequence=[item], **tags)
    assert compute_max_error(path, expected) == 0


@pytest.mark.parametrize(("used", "declared"), [(10, 14), (10, 12), (12, 14), (12, 15), (8, 12)])
@pytest.mark.parametrize("photometric", ["MONOCHROME2", "MONOCHROME1", "RGB"])
@pytest.mark.parametrize("marker_size", [0, 1, 8])
def test_overstated_bits_stored_is_ignored(tmp_path, used, declared, photometric, marker_size):
    levels = (RGB if photometric == "RGB" else GRAY).copy()
    stored = scale_to_bit_depth(levels, used)
    stored[:marker_size, :marker_size], levels[:marker_size, :marker_size] = 2**declared - 1, 255
    path = save_dicom(tmp_path / "a.dcm", stored, photometric, declared)
    assert compute_max_error(path, 255 - levels if photometric == "MONOCHROME1" else levels) == 0


def test_dark_image_with_highlights_keeps_bits_stored(tmp_path):
    levels = GRAY // 4
    levels[:6, :6] = 200 + GRAY[:6, :6] // 4
    path = save_dicom(tmp_path / "a.dcm", scale_to_bit_depth(levels, 12))
    assert compute_max_error(path, levels) == 0


@pytest.mark.parametrize("bits", [9, 11, 12, 13, 14, 15])
def test_image_below_half_range_keeps_bits_stored(tmp_path, bits):
    path = save_dicom(tmp_path / "a.dcm", scale_to_bit_depth(GRAY // 2, bits), bits=bits)
    assert compute_max_error(path, GRAY // 2) == 0


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian])
@pytest.mark.parametrize(
    "tags",
    [
        {"LUTExplanation": "NORMAL"},
        {"LUTDescriptor": None, "LUTData": None},
        {"LUTDescriptor": [4096, 0, 12]},
        {"LUTDescriptor": [0, 0, 16], "LUTData": b""},
    ],
)
def test_empty_voi_lut_item_falls_back_to_window(tmp_path, syntax, tags):
    window = {"WindowCenter": 1128, "WindowWidth": 256, "VOILUTSequence": [make_item(**tags)]}
    path = save_dicom(tmp_path / "a.dcm", GRAY + np.uint16(1000), syntax=syntax, **window)
    assert compute_max_error(path) == 0


def test_voi_lut_after_empty_item_is_applied(tmp_path):
    items = [make_item(), make_lut(RAMP[::-1])]
    path = save_dicom(tmp_path / "a.dcm", scale_to_bit_depth(255 - GRAY, 12), VOILUTSequence=items)
    assert compute_max_error(path) == 0


def test_image_cached_by_decoding_version_3_is_decoded_again(tmp_path, monkeypatch):
    monkeypatch.setenv("SEVJAX_CACHE", str(tmp_path / "cache"))
    files = [str(save_dicom(tmp_path / "a.dcm", scale_to_bit_depth(GRAY, 10), bits=14))]
    with monkeypatch.context() as patch:
        patch.setattr(cache, "DECODING_VERSION", 3)
        cache.load_cached_images(files, ["a"], lambda _: GRAY // 16, 32, 1)
    images = cache.load_cached_images(
        files, ["a"], lambda row: decode_image(files[row], 32, 1), 32, 1
    )
    np.testing.assert_array_equal(images.pixels[0, ..., 0], GRAY)
