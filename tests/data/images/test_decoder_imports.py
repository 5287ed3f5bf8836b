"""Importing the DICOM decoder. Each test needs a process that has not imported pydicom yet."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from pydicom.data import get_testdata_file

import sevjax

UNCOMPRESSED_FILE = get_testdata_file("MR_small.dcm", download=False)
JPEG_LS_FILE = get_testdata_file("MR_small_jpeg_ls_lossless.dcm", download=False)


def run_script(script, working_directory, *arguments):
    """Returns the output of `python -c`, which like `-m` imports from the working directory."""
    environment = os.environ | {"PYTHONPATH": str(Path(sevjax.__file__).parents[1])}
    command = [sys.executable, "-c", script, *arguments]
    result = subprocess.run(
        command, cwd=working_directory, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


DECODE_BESIDE_USER_PACKAGE = """
import importlib, sys
from sevjax.data.images.files import decode_image
path, name, order = sys.argv[1:]
imported_before = importlib.import_module(name) if order == "before" else None
shape = decode_image(path, 8, 1).shape
assert sys.modules.get(name) is imported_before
print(shape, importlib.import_module(f"{name}.model").VALUE)
"""


@pytest.mark.parametrize(("name", "order"), [("dl", "before"), ("dl", "after"), ("DLFCN", "after")])
def test_user_package_named_dl_and_dicom_decoder_both_import(tmp_path, name, order):
    (tmp_path / name).mkdir()
    (tmp_path / name / "model.py").write_text("VALUE = 7")
    output = run_script(DECODE_BESIDE_USER_PACKAGE, tmp_path, UNCOMPRESSED_FILE, name, order)
    assert output == "(8, 8, 1) 7"


BUILD_CACHE = """
import sys
from sevjax.data.images.cache import load_cached_images
from sevjax.data.images.files import decode_image
path, *absent_modules = sys.argv[1:]
sys.modules.update(dict.fromkeys(absent_modules))
try:
    images = load_cached_images([path], [path], lambda row: decode_image(path, 8, 1), 8, 1)
    print(images.unreadable, images.pixels.any())
except ImportError as error:
    print("ImportError:", error)
"""


@pytest.mark.parametrize(
    ("module", "package"), [("pydicom", "pydicom"), ("_gdcm", "python-gdcm"), (None, "pydicom")]
)
def test_decoder_import_failure_is_not_an_unreadable_file(tmp_path, monkeypatch, module, package):
    monkeypatch.setenv("SEVJAX_CACHE", str(tmp_path / "cache"))
    if module is None:
        (tmp_path / "pydicom.py").write_text("raise AttributeError('broken installation')")
    output = run_script(BUILD_CACHE, tmp_path, JPEG_LS_FILE, *filter(None, [module]))
    assert output.startswith("ImportError:") and package in output
    (tmp_path / "pydicom.py").unlink(missing_ok=True)
    assert run_script(BUILD_CACHE, tmp_path, JPEG_LS_FILE) == "{} True"
