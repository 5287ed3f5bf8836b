import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import uid
from pydicom.data import get_testdata_file

from sevjax.data.images import pixels
from sevjax.data.images.files import decode_image, find_images, infer_channel_count
from sevjax.errors import InputError

# The levels exclude black and white, so that unintended contrast stretching is detected.
GRAY = np.random.default_rng(0).integers(20, 220, (32, 32), np.uint8)


def save_dicom(path, stored, photometric="MONOCHROME2", bits=12, syntax=None, **tags):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = uid.DigitalXRayImageStorageForPresentation
    dataset.set_pixel_data(stored, photometric, bits)
    dataset.update(tags)
    if syntax:
        dataset.compress(syntax)
    dataset.save_as(path, enforce_file_format=True)


def scale_to_bit_depth(gray, bits):
    return np.rint(gray / 255 * (2**bits - 1)).astype(np.uint16)


def save_rotated(path, gray):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(gray)).save(path, exif=exif, quality=100)


def save_palette(path, gray):
    image = Image.fromarray(255 - gray)
    image.putpalette(np.repeat(np.arange(255, -1, -1), 3).tolist())
    image.save(path, transparency=bytes(range(256)))


WRITERS = {
    "gray.png": lambda path, gray: Image.fromarray(gray).save(path),
    "rgb.png": lambda path, gray: Image.fromarray(gray).convert("RGB").save(path),
    "rgba.png": lambda path, gray: Image.fromarray(gray).convert("RGBA").save(path),
    "palette.png": save_palette,
    "16.png": lambda path, gray: Image.fromarray(scale_to_bit_depth(gray, 16)).save(path),
    "12_in_16.png": lambda path, gray: Image.fromarray(scale_to_bit_depth(gray, 12)).save(path),
    "float.tif": lambda path, gray: Image.fromarray(np.float32(gray / 255)).save(path),
    "rotated.jpg": save_rotated,
    "rotated.png": save_rotated,
    "monochrome2.dcm": lambda path, gray: save_dicom(path, scale_to_bit_depth(gray, 12)),
    "monochrome1.dcm": lambda path, gray: save_dicom(
        path, 4095 - scale_to_bit_depth(gray, 12), "MONOCHROME1"
    ),
    "12_in_16.dcm": lambda path, gray: save_dicom(path, scale_to_bit_depth(gray, 12), bits=16),
    "no_suffix": lambda path, gray: save_dicom(path, gray, bits=8),
    "rle.dcm": lambda path, gray: save_dicom(
        path, scale_to_bit_depth(gray, 12), syntax=uid.RLELossless
    ),
    "empty_window.dcm": lambda path, gray: save_dicom(
        path, scale_to_bit_depth(gray, 12), WindowCenter=None, WindowWidth=None
    ),
    "negative_slope.dcm": lambda path, gray: save_dicom(
        path, 4095 - scale_to_bit_depth(gray, 12), RescaleSlope=-1, RescaleIntercept=4095
    ),
    "rescaled_window.dcm": lambda path, gray: save_dicom(
        path,
        gray.astype(np.int16) - 300,
        RescaleSlope=2,
        RescaleIntercept=100,
        WindowCenter=[-244.5, 0],
        WindowWidth=[511, 10],
    ),
    "inverted_window.dcm": lambda path, gray: save_dicom(
        path, 1255 - gray.astype(np.uint16), "MONOCHROME1", WindowCenter=1128, WindowWidth=256
    ),
}


def compute_max_error(path, expected):
    return np.abs(decode_image(path, len(expected), 1).astype(int) - expected).max()


@pytest.mark.parametrize("name", WRITERS)
def test_all_encodings_decode_identically(tmp_path, name):
    WRITERS[name](tmp_path / name, GRAY)
    assert compute_max_error(tmp_path / name, GRAY[..., None]) <= name.endswith("jpg")


@pytest.mark.parametrize("size", [1024, 224])
def test_real_xray_decodes_identically_in_five_encodings(real_data, tmp_path, size):
    original = real_data / "chestxray14_native" / "images" / "00000001_000.png"
    with Image.open(original) as image:
        gray = np.asarray(image.convert("L"))
        # The reference is Pillow's full filter, without the decoder's integer-factor downsampling.
        expected = np.asarray(image.convert("L").resize((size, size), Image.Resampling.BILINEAR))
    decoded = decode_image(original, size, 1)
    assert np.abs(decoded[..., 0].astype(int) - expected).mean() < 0.5
    for name in ("gray.png", "rgba.png", "16.png", "monochrome1.dcm", "monochrome2.dcm"):
        WRITERS[name](tmp_path / name, gray)
        assert compute_max_error(tmp_path / name, decoded) == 0


def test_lookup_table_takes_precedence_over_window(tmp_path):
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", [256, 0, 12])
    table.add_new("LUTData", "US", scale_to_bit_depth(np.arange(255, -1, -1), 12).tolist())
    stored = 255 - GRAY.astype(np.uint16)
    save_dicom(tmp_path / "a.dcm", stored, VOILUTSequence=[table], WindowCenter=9, WindowWidth=9)
    assert compute_max_error(tmp_path / "a.dcm", GRAY[..., None]) == 0


def get_sample_path(name):
    return get_testdata_file(name, download=False)


@pytest.mark.parametrize(
    "syntax", ["RLE", "bigendian", "implicit", "jp2klossless", "jpeg_ls_lossless"]
)
def test_transfer_syntaxes_decode_identically(syntax):
    path = get_sample_path(f"MR_small_{syntax}.dcm")
    assert compute_max_error(path, decode_image(get_sample_path("MR_small.dcm"), 64, 1)) == 0


def test_dicom_without_meta_header_is_decoded(tmp_path):
    save_dicom(tmp_path / "a.dcm", GRAY, bits=8)
    bare = pydicom.Dataset(dict(pydicom.dcmread(tmp_path / "a.dcm").items()))
    bare.save_as(tmp_path / "b.dcm", implicit_vr=True)
    assert compute_max_error(tmp_path / "b.dcm", GRAY[..., None]) == 0


def test_color_dicom_keeps_color():
    assert decode_image(get_sample_path("SC_rgb_rle_16bit.dcm"), 100, 3)[0, 0].tolist() == [
        255,
        0,
        0,
    ]
    assert infer_channel_count([get_sample_path("examples_palette.dcm")]) == 3
    assert infer_channel_count([get_sample_path("CT_small.dcm")]) == 1


def test_gray_rgb_image_has_one_channel(tmp_path):
    WRITERS["rgb.png"](tmp_path / "a.png", GRAY)
    assert infer_channel_count([str(tmp_path / "a.png")]) == 1
    np.testing.assert_array_equal(decode_image(tmp_path / "a.png", 32, 3), np.dstack([GRAY] * 3))


def test_resize_is_antialiased_and_keeps_edges(tmp_path):
    stripes = np.tile(np.uint8([0, 255]), (90, 151))
    stripes[:, -40:] = 255
    Image.fromarray(stripes).save(tmp_path / "a.png")
    image = decode_image(tmp_path / "a.png", 16, 1)
    assert np.abs(image[:, :12].astype(int) - 128).max() <= 4
    assert (image[:, -1] == 255).all()


def test_unreadable_file_errors_name_path(tmp_path, monkeypatch):
    for name in ("gray.png", "monochrome2.dcm", "rotated.jpg"):
        WRITERS[name](tmp_path / name, GRAY)
        (tmp_path / f"truncated_{name}").write_bytes((tmp_path / name).read_bytes()[:-200])
        (tmp_path / f"text_{name}").write_text("<html>")
        for bad_name in (f"truncated_{name}", f"text_{name}", f"absent_{name}"):
            with pytest.raises(InputError, match=f"{bad_name}: ."):
                decode_image(tmp_path / bad_name, 16, 1)
    with pytest.raises(InputError, match="2 frames"):
        decode_image(get_sample_path("SC_rgb_rle_2frame.dcm"), 16, 1)
    monkeypatch.setattr(pixels, "MAX_PIXELS", 1000)
    for name in ("gray.png", "monochrome2.dcm"):
        with pytest.raises(InputError, match="32 × 32 pixels is past the limit"):
            decode_image(tmp_path / name, 16, 1)


def test_find_images_skips_hidden_and_non_image_files(tmp_path):
    (tmp_path / "deep").mkdir()
    for name in ("deep/IM0001", "b.DCM"):
        save_dicom(tmp_path / name, GRAY, bits=8)
    for name in ("a.PNG", "._a.PNG", "notes.txt"):
        (tmp_path / name).write_text("")
    (tmp_path / "deep" / "loop").symlink_to(tmp_path)
    paths = find_images([tmp_path, tmp_path / "a.PNG", tmp_path / "absent.png"])
    assert [path.name for path in paths] == ["a.PNG", "b.DCM", "IM0001", "absent.png"]


def test_dicom_patient_ids_group_images(tmp_path, load_source):
    for row in range(30):
        (directory := tmp_path / "ab"[row % 2]).mkdir(exist_ok=True)
        pixels = np.random.default_rng(row).integers(256, size=GRAY.shape, dtype=np.uint8)
        save_dicom(directory / f"{row}.dcm", pixels, bits=8, PatientID=f"P{row // 3}")
    assert sum(load_source("folders", tmp_path).build_summary()["patients"].values()) == 10
