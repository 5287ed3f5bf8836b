"""DICOM files as exporters write them. Each must decode to the gray levels it was made from."""

import importlib.util
import subprocess
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.encaps import encapsulate, generate_frames
from pydicom.pixels import apply_modality_lut, apply_windowing

from sevjax.data.images.dicom import read_dicom_tag
from sevjax.data.images.files import decode_image
from sevjax.errors import InputError

GRAY = np.random.default_rng(0).integers(20, 220, (32, 32), np.uint8)
GRAY_12_BIT = np.rint(GRAY / 255 * 4095).astype(np.uint16)
SIGNED = GRAY_12_BIT.astype(np.int16)
RAMP = np.arange(4096)


def make_item(**tags):
    dataset = pydicom.Dataset()
    for keyword, value in tags.items():
        if isinstance(value, tuple):
            dataset.add_new(keyword, *value)
        else:
            setattr(dataset, keyword, value)
    return dataset


def make_lut(entries, bits, first=0, dtype="<u2"):
    data = ("OW", entries.astype(dtype).tobytes()) if dtype else ("US", entries.tolist())
    return [make_item(LUTDescriptor=("US", [len(entries) % 2**16, first, bits]), LUTData=data)]


def save_dicom(path, stored, photometric="MONOCHROME2", bits=16, syntax=None, **tags):
    dataset = make_item(SOPClassUID=uid.DigitalXRayImageStorageForPresentation, PatientID="P7")
    dataset.set_pixel_data(stored, photometric, bits)
    dataset.update(make_item(**tags))
    dataset.file_meta.TransferSyntaxUID = syntax or uid.ExplicitVRLittleEndian
    dataset.save_as(path, enforce_file_format=True)
    return path


def compute_max_error(path, expected=GRAY):
    return np.abs(decode_image(path, 32, 1)[..., 0].astype(int) - expected).max()


WINDOW = {"WindowCenter": 2048, "WindowWidth": 4096}
EIGHT_BIT_RAMP = np.rint(RAMP / 4095 * 255).astype(int)
CASES = {
    "table of 12 bits in 16": (GRAY_12_BIT, {"VOILUTSequence": make_lut(RAMP, 16)}),
    "table of 15 bits in 16": (GRAY_12_BIT, {"VOILUTSequence": make_lut(RAMP * 8, 16)}),
    "table with understated bit depth": (GRAY_12_BIT, {"VOILUTSequence": make_lut(RAMP, 8)}),
    "table of 65,536": (GRAY_12_BIT * 16, {"VOILUTSequence": make_lut(np.arange(2**16), 16)}),
    "8-bit table in words": (GRAY_12_BIT, {"VOILUTSequence": make_lut(EIGHT_BIT_RAMP, 8)}),
    "8-bit table in bytes": (
        GRAY_12_BIT,
        {"VOILUTSequence": make_lut(EIGHT_BIT_RAMP, 8, dtype="u1")},
    ),
    "8-bit table in numbers": (
        GRAY_12_BIT,
        {"VOILUTSequence": make_lut(EIGHT_BIT_RAMP, 8, dtype=None)},
    ),
    "table from -2048": (SIGNED - 2048, {"VOILUTSequence": make_lut(RAMP, 12, 2**16 - 2048)}),
    "modality table": (4095 - GRAY_12_BIT, {"ModalityLUTSequence": make_lut(RAMP[::-1], 16)}),
    "modality table and window": (
        4095 - GRAY_12_BIT,
        {"ModalityLUTSequence": make_lut(RAMP[::-1], 12)} | WINDOW,
    ),
    "empty rescale": (GRAY_12_BIT, {"RescaleSlope": None, "RescaleIntercept": None}),
    "empty rescale and window": (
        GRAY_12_BIT,
        {"RescaleSlope": None, "RescaleIntercept": 0} | WINDOW,
    ),
    "intercept alone": (GRAY_12_BIT + 1000, {"RescaleIntercept": -1000} | WINDOW),
    "empty function": (GRAY_12_BIT, {"VOILUTFunction": ""} | WINDOW),
    "empty table": (GRAY_12_BIT, {"VOILUTSequence": [make_item()]} | WINDOW),
    "sigmoid": (
        np.rint(2000 - 250 * np.log(255 / GRAY - 1)).astype(np.uint16),
        {"WindowCenter": 2000, "WindowWidth": 1000, "VOILUTFunction": "SIGMOID"},
    ),
    "inverse": (4095 - GRAY_12_BIT, {"PresentationLUTShape": "INVERSE"}),
    "inverse with MONOCHROME1": (
        4095 - GRAY_12_BIT,
        {"PresentationLUTShape": "INVERSE", "photometric": "MONOCHROME1"},
    ),
    "functional groups": (
        GRAY.astype(np.uint16),
        {
            "SharedFunctionalGroupsSequence": [
                make_item(
                    PixelValueTransformationSequence=[
                        make_item(RescaleSlope=2, RescaleIntercept=100)
                    ],
                    FrameVOILUTSequence=[make_item(WindowCenter=9, WindowWidth=9)],
                )
            ],
            "PerFrameFunctionalGroupsSequence": [
                make_item(FrameVOILUTSequence=[make_item(WindowCenter=355.5, WindowWidth=511)])
            ],
        },
    ),
    "12 bits of color in 16": (np.dstack([GRAY_12_BIT] * 3), {"photometric": "RGB"}),
    "8-bit palette of 4,096": (
        GRAY_12_BIT,
        {"photometric": "PALETTE COLOR"}
        | {
            f"{color}PaletteColorLookupTable{part}": value
            for color in ("Red", "Green", "Blue")
            for part, value in [
                ("Descriptor", ("US", [4096, 0, 8])),
                ("Data", np.uint8(EIGHT_BIT_RAMP).tobytes()),
            ]
        },
    ),
    "deflated": (GRAY_12_BIT, {"syntax": uid.DeflatedExplicitVRLittleEndian} | WINDOW),
}


@pytest.mark.parametrize("name", CASES)
def test_display_tags_recover_gray_levels(tmp_path, name):
    stored, tags = CASES[name]
    assert compute_max_error(save_dicom(tmp_path / "a.dcm", stored, **tags)) == 0


@pytest.mark.parametrize(
    ("stored", "fill", "tags"),
    [
        (GRAY_12_BIT, 65535, {"PixelPaddingValue": ("US", 65535)}),
        (SIGNED, -32768, {"PixelPaddingValue": ("SS", -32768)}),
        (SIGNED, -2000, {"PixelPaddingValue": ("US", 63536)}),
        (4095 - GRAY_12_BIT, 0, {"PixelPaddingValue": ("US", 0), "photometric": "MONOCHROME1"}),
        (
            GRAY_12_BIT,
            60000 + np.arange(32),
            {"PixelPaddingValue": ("US", 60031), "PixelPaddingRangeLimit": ("US", 60000)},
        ),
    ],
)
def test_padding_is_black_and_does_not_affect_range(tmp_path, stored, fill, tags):
    stored, expected = stored.copy(), GRAY.copy()
    stored[:20], expected[:20] = fill, 0
    assert compute_max_error(save_dicom(tmp_path / "a.dcm", stored, **tags), expected) == 0


@pytest.mark.parametrize(("size", "value"), [(1, 4096), (1, 32767), (8, 32767)])
@pytest.mark.parametrize("stored", [GRAY_12_BIT, SIGNED], ids=["unsigned", "signed"])
def test_marker_does_not_affect_range(tmp_path, stored, size, value):
    stored, expected = stored.copy(), GRAY.copy()
    stored[:size, :size], expected[:size, :size] = value, 255
    assert compute_max_error(save_dicom(tmp_path / "a.dcm", stored), expected) == 0


@pytest.mark.parametrize("function", ["LINEAR", "LINEAR_EXACT", "SIGMOID"])
def test_windows_match_pydicom(tmp_path, function):
    rng = np.random.default_rng(0)
    for stored in [GRAY_12_BIT, SIGNED - 2048] * 4:
        tags = {"WindowCenter": rng.integers(3000), "WindowWidth": rng.integers(2, 5000)}
        tags |= {"RescaleSlope": rng.choice([1, 0.5, -2]), "RescaleIntercept": -100}
        tags = {keyword: float(value) for keyword, value in tags.items()}
        path = save_dicom(tmp_path / "a.dcm", stored, bits=12, VOILUTFunction=function, **tags)
        dataset = pydicom.dcmread(path)
        with np.errstate(over="ignore"):
            black, white = apply_windowing(np.array([-np.inf, np.inf]), dataset)
            expected = apply_windowing(apply_modality_lut(stored, dataset), dataset)
        assert compute_max_error(path, 255 * (expected - black) / (white - black)) < 0.501


def test_float_pixel_data_is_decoded(tmp_path):
    dataset = pydicom.dcmread(
        save_dicom(tmp_path / "a.dcm", GRAY_12_BIT, WindowCenter=1, WindowWidth=2)
    )
    del dataset.PixelData, dataset.BitsStored, dataset.HighBit, dataset.PixelRepresentation
    dataset.BitsAllocated, dataset.FloatPixelData = 32, np.float32(GRAY / 127.5).tobytes()
    dataset.save_as(tmp_path / "a.dcm")
    assert compute_max_error(tmp_path / "a.dcm") == 0


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({"VOILUTFunction": "CUBIC"} | WINDOW, "VOILUTFunction is 'CUBIC'"),
        ({"RescaleSlope": ("LO", "1,0")}, "RescaleSlope is not a number"),
        ({"VOILUTSequence": [make_item(LUTDescriptor=("US", [4096, 0, 12]))]}, "LUTData"),
        ({"NumberOfFrames": 2}, "2 frames"),
    ],
)
def test_invalid_tag_is_named_in_error(tmp_path, tags, cause):
    with pytest.raises(InputError, match=cause):
        decode_image(save_dicom(tmp_path / "a.dcm", GRAY_12_BIT, **tags), 32, 1)


@pytest.mark.parametrize("codec", ["--jpeg", "--jpegls"])
def test_lossless_jpeg_decodes_and_corrupt_jpeg_raises(tmp_path, codec):
    converter = Path(importlib.util.find_spec("_gdcm").origin).with_name("gdcmconv")
    path = tmp_path / "a.dcm"
    for stored, photometric in (GRAY_12_BIT, "MONOCHROME2"), (4095 - GRAY_12_BIT, "MONOCHROME1"):
        uncompressed = save_dicom(tmp_path / "plain.dcm", stored, photometric, 12)
        subprocess.run([converter, codec, uncompressed, path], check=True)
        assert compute_max_error(path) == 0
    dataset = pydicom.dcmread(path)
    jpeg = next(generate_frames(dataset.PixelData, number_of_frames=1))
    for rows, data in (16, jpeg), (64, jpeg), (32, jpeg[:600]), (32, jpeg[:20] + bytes(900)):
        dataset.Rows, dataset.PixelData = rows, encapsulate([data])
        dataset.save_as(path)
        with pytest.raises(InputError, match="export it again"):
            decode_image(path, 32, 1)


@pytest.mark.parametrize(
    ("size", "tag"), [(40_000, 0x7FE00010), (32, 0x7FE00010), (32, 0x00291010)], ids=str
)
def test_deflate_bomb_is_rejected_in_bounded_memory(tmp_path, size, tag):
    path = save_dicom(
        tmp_path / "a.dcm", GRAY_12_BIT, syntax=uid.DeflatedExplicitVRLittleEndian, Rows=size
    )
    content = path.read_bytes()
    start = 144 + int.from_bytes(content[140:144], "little")
    tags = zlib.decompress(content[start:], -15)[: -GRAY_12_BIT.nbytes - 12]
    tags = tags.replace(b"\x11\0US\2\0\x20\0", b"\x11\0US\2\0" + size.to_bytes(2, "little"))
    tags += np.array([tag >> 16, tag & 0xFFFF], "<u2").tobytes() + b"OW\0\0\0\0\0\x40"

    def deflate_block(data):
        deflater = zlib.compressobj(wbits=-15)
        return deflater.compress(data) + deflater.flush(zlib.Z_FULL_FLUSH)

    path.write_bytes(
        content[:start] + deflate_block(tags) + deflate_block(bytes(2**20)) * 1024 + b"\3\0"
    )
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="limit"):
            decode_image(path, 32, 1)
        assert read_dicom_tag(path, "PatientID") == "P7"
        assert tracemalloc.get_traced_memory()[1] < 40e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("shift", [4, 0], ids=["left-aligned", "HighBit is wrong"])
def test_twelve_bits_with_high_bit_15_are_decoded(tmp_path, shift):
    assert (
        compute_max_error(
            save_dicom(tmp_path / "a.dcm", GRAY_12_BIT << shift, BitsStored=12, HighBit=15)
        )
        <= 1
    )


def test_stale_window_of_8_bit_file_is_ignored(tmp_path):
    assert compute_max_error(save_dicom(tmp_path / "a.dcm", GRAY, bits=8, **WINDOW)) == 0
