"""Tests that commands reject input above each size limit, in a process with a 1 GiB memory cap."""

import gzip
import io
import json
import os
import struct
import subprocess
import sys
import zipfile
import zlib

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet
import pydicom
import pytest

from sevjax.data.images.files import decode_image

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's memory cap")

MEMORY_CAPPED_SCRIPT = """
import contextlib, io, json, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (90, 90))
from sevjax.cli import main
for line in sys.argv[1:]:
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        print(json.dumps([line, main(line.split()), stderr.getvalue()]))
"""
SCORE = "score --truth truth.csv --predictions"
EXPECTED_ERRORS = {
    f"{SCORE} plain.csv": "plain.csv holds more than 2 GiB",
    f"{SCORE} expands.csv.gz": "expands.csv.gz holds more than 2 GiB",
    f"{SCORE} expands.parquet": "expands.parquet holds more than 2 GiB",
    f"{SCORE} expands.npz": "expands.npz holds more than 2 GiB",
    f"{SCORE} dense.csv.gz": "times its size; above 64 MiB the limit is 100 times",
    f"{SCORE} line.csv.gz": "line 2 is longer than 4 MiB",
    f"{SCORE} quote.csv": "never closed",
    f"{SCORE} uneven.csv": "more than 1,000,000 rows with fewer or more values",
    f"{SCORE} expands.xlsx": "expands.xlsx exceeds the limit for a workbook",
    f"{SCORE} sparse.xlsx": "sparse.xlsx exceeds the limit for a workbook",
    f"{SCORE} long.csv": "has values for only 20,001 of their pairs",
    f"{SCORE} cells.csv": "the limit is 500,000,000 values",
    f"{SCORE} labels.csv": "100,002 columns; the limit is 100,000",
    f"{SCORE} labels.npz": "100,001 columns; the limit is 100,000",
    "tree deep.csv": "5000 deep; the limit is 100",
    "tree deep.json": "too deep; the limit is 100",
    "tree nodes.csv": "1,000,000 nodes; the limit is 200,000",
    "data classes.csv --name table": "10,001 different labels; the limit is 10,000",
    **{
        f"data {name}.csv --name table": "is past the limit of 64,000,000 pixels"
        for name in ("large.png", "expands.png", "large.dcm")
    },
}


def write_black_png(path, size):
    """Streams the PNG, since Pillow would need the whole image in memory."""

    def pack_chunk(kind, content):
        payload = kind + content
        return struct.pack(">I", len(content)) + payload + struct.pack(">I", zlib.crc32(payload))

    deflater = zlib.compressobj(1)
    pixels = (
        b"".join(deflater.compress(bytes(1 + size // 8)) for _ in range(size)) + deflater.flush()
    )
    header = struct.pack(">IIBBBBB", size, size, 1, 0, 0, 0, 0)
    parts = pack_chunk(b"IHDR", header), pack_chunk(b"IDAT", pixels), pack_chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(parts))


def write_dicom(path, pixels, size):
    file = pydicom.Dataset()
    file.set_pixel_data(pixels, "MONOCHROME2", 12)
    file.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    file.Rows = file.Columns = size
    file.save_as(path, enforce_file_format=True)


def write_tables(directory):
    (directory / "truth.csv").write_text("id,a\nx,1\n")
    with (directory / "plain.csv").open("wb") as sparse:
        sparse.truncate(3 << 30)
    rows = gzip.compress((b"x" * 1020 + b",0\n") * (1 << 14), 1)
    (directory / "expands.csv.gz").write_bytes(gzip.compress(b"id,a\n") + rows * 200)
    (directory / "dense.csv.gz").write_bytes(gzip.compress(b"id,a\n") + rows * 8)
    (directory / "line.csv.gz").write_bytes(gzip.compress(b"id,a\nx" + "é".encode() * (5 << 20), 1))
    (directory / "quote.csv").write_text("id,a\n" + "x,0\n" * 99 + '"' + "x,0\n" * (4 << 20))
    (directory / "uneven.csv").write_text("id,a\n" + "x,0\n" * 99 + "x\n" * 1_000_001)
    pairs = "".join(f"x{index},y{index},0.5\n" for index in range(20_000))
    (directory / "long.csv").write_text(f"id,finding,p\nx0,y1,0.5\n{pairs}")
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["XFD1048576"] = "id"
    book.save(directory / "sparse.xlsx")
    repeated = pa.DictionaryArray.from_arrays(np.zeros(300_000, np.int8), ["x" * 10_000])
    pa.parquet.write_table(pa.table({"id": repeated}), directory / "expands.parquet")
    for name in "expands.npz", "expands.xlsx":
        with zipfile.ZipFile(directory / name, "w") as archive:
            archive.writestr("probabilities.npy", b"")
            archive.infolist()[0].file_size = 3 << 30
    header = "id," + ",".join(f"c{index}" for index in range(100_001))
    (directory / "labels.csv").write_text(f"{header}\nx{',0' * 100_001}\n")
    (directory / "cells.csv").write_text(header[:5000] + "\n" * 1_000_000)
    np.savez(directory / "labels.npz", probabilities=np.zeros((2, 100_001)))


def write_trees(directory):
    for name, count, step in ("deep", 4999, 1), ("nodes", 1_000_000, 2_000_000):
        rows = (f"n{index},n{min(index + step, count)}\n" for index in range(count))
        (directory / f"{name}.csv").write_text("label,parent\n" + "".join(rows))
    (directory / "deep.json").write_text(
        "".join(f'{{"{depth}": ' for depth in range(300)) + "[]" + "}" * 300
    )


def write_images(directory):
    write_black_png(directory / "large.png", 8008)
    write_black_png(directory / "expands.png", 40_000)
    write_dicom(directory / "large.dcm", np.zeros((2, 2), np.uint16), 40_000)
    for name in "large.png", "expands.png", "large.dcm":
        rows = "".join(f"{label}{name},{label}\n" for label in "abc")
        (directory / f"{name}.csv").write_text(f"path,label\n{rows}")
        for label in "abc":
            (directory / f"{label}{name}").symlink_to(name)
    rows = "".join(f"{index}.png,class {index}\n" for index in range(10_001))
    (directory / "classes.csv").write_text(f"path,label\n{rows}")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("limits")
    for write in write_tables, write_trees, write_images:
        write(directory)
    # The cap also counts memory that thread pools and Arrow's allocator only reserve.
    overrides = {"OMP_NUM_THREADS": "1", "ARROW_DEFAULT_MEMORY_POOL": "system"}
    arguments = [sys.executable, "-c", MEMORY_CAPPED_SCRIPT, *EXPECTED_ERRORS]
    process = subprocess.run(
        arguments, cwd=directory, env=os.environ | overrides, capture_output=True
    )
    assert process.returncode == 0, process.stderr.decode()
    return {command: rest for command, *rest in map(json.loads, io.BytesIO(process.stdout))}


@pytest.mark.parametrize("command", EXPECTED_ERRORS)
def test_oversized_input_is_rejected_within_one_gibibyte(command, results):
    status, message = results[command]
    assert status == 1 and EXPECTED_ERRORS[command] in message


def test_4000_px_dicom_is_within_pixel_limit(tmp_path):
    pixels = np.zeros((4000, 4000), np.uint16)
    pixels[2000:] = 4095
    write_dicom(tmp_path / "film.dcm", pixels, 4000)
    assert decode_image(tmp_path / "film.dcm", 8, 1)[[0, -1], 0, 0].tolist() == [0, 255]
