import concurrent.futures
import os
import shutil
import subprocess
import sys
import time
import types

import numpy as np
import pytest

from sevjax.data.images import cache
from sevjax.errors import InputError


@pytest.fixture
def files(tmp_path):
    for row in range(200):
        (tmp_path / str(row)).write_bytes(bytes([row]))
    return [str(tmp_path / str(row)) for row in range(200)]


def build_cache(files, size=8, before_decode=lambda row: None):
    """Returns the cached images' gray levels, and the rows that were decoded."""
    decoded = []

    def decode_row(row):
        before_decode(row)
        decoded.append(row)
        with open(files[row], "rb") as file:  # noqa: PTH123
            return np.full((size, size, 1), file.read()[0], np.uint8)

    images = cache.load_cached_images(files, files, decode_row, size, 1)
    return images.pixels[:, -1, -1, 0], sorted(decoded)


def test_only_changed_files_are_decoded_and_open_maps_are_unaffected(files, tmp_path):
    first, decoded = build_cache(files)
    assert first.tolist() == decoded == list(range(200))
    assert build_cache(files)[1] == []
    (tmp_path / "5").write_bytes(b"\xff")
    os.utime(tmp_path / "5", ns=(0, 0))
    mtime = (tmp_path / "6").stat().st_mtime_ns
    (tmp_path / "6").write_bytes(b"\xfe\0")
    os.utime(tmp_path / "6", ns=(mtime, mtime))
    second, decoded = build_cache(files)
    assert (decoded, second[4:8].tolist()) == ([5, 6], [4, 255, 254, 7])
    assert first[4:8].tolist() == [4, 5, 6, 7]
    assert len(build_cache(files, size=9)[1]) == 200


def test_changes_with_equal_size_and_mtime_are_detected(files, tmp_path):
    for file in files:
        os.utime(file, ns=(0, 0))
    build_cache(files)
    for old, new in ("5", "temporary"), ("6", "5"), ("temporary", "6"):
        (tmp_path / old).rename(tmp_path / new)
    (tmp_path / "7").write_bytes(b"\xff")
    os.utime(files[7], ns=(0, 0))
    levels, decoded = build_cache(files)
    assert (decoded, levels[5:8].tolist()) == ([5, 6, 7], [6, 5, 255])


def test_metadata_change_alone_decodes_nothing(files, tmp_path):
    build_cache(files)
    os.utime(files[1], ns=(0, 0))
    (tmp_path / "2").chmod(0o400)
    shutil.move(shutil.copy(files[3], tmp_path / "copy"), files[3])
    assert build_cache(files)[1] == []


def test_remounted_bucket_is_not_reread(files, monkeypatch):
    """gcsfuse assigns new inode numbers at each mount, and reports mtime as ctime."""
    for row, file in enumerate(files):
        os.utime(file, ns=(0, 5 if row == 6 else row))
    make_signature, compute_checksum = cache._make_signature, cache.compute_checksum
    read_files = []

    def simulate_mount(mount_index):
        def make_mounted_signature(status):
            same = {"st_size": status.st_size, "st_mtime_ns": status.st_mtime_ns}
            changed = {
                "st_ctime_ns": status.st_mtime_ns,
                "st_ino": status.st_ino + 1000 * mount_index,
            }
            return make_signature(types.SimpleNamespace(**same, **changed))

        monkeypatch.setattr(cache, "_make_signature", make_mounted_signature)

    simulate_mount(1)
    build_cache(files)
    shutil.move(files[5], f"{files[5]}.tmp")
    shutil.move(files[6], files[5])
    shutil.move(f"{files[5]}.tmp", files[6])
    simulate_mount(2)
    monkeypatch.setattr(
        cache,
        "compute_checksum",
        lambda *args: read_files.append(args[0]) or compute_checksum(*args),
    )
    assert build_cache(files)[1] == [5, 6]
    assert set(read_files) == {files[5], files[6]}


def test_new_decoding_version_invalidates_cache(files, monkeypatch):
    build_cache(files)
    monkeypatch.setattr(cache, "DECODING_VERSION", cache.DECODING_VERSION + 1)
    assert len(build_cache(files)[1]) == 200


KILLED_BUILD = """
import os, signal, sys
import numpy as np
from sevjax.data.images import cache
cache.COMMIT_INTERVAL_SECONDS = 0
cache.count_usable_cores = lambda: 1
def decode(row):
    if row == 120:
        os.kill(os.getpid(), signal.SIGKILL)
    return np.full((8, 8, 1), row, np.uint8)
cache.load_cached_images(sys.argv[1:], sys.argv[1:], decode, 8, 1)
"""


def test_killed_build_resumes(files):
    assert subprocess.run([sys.executable, "-c", KILLED_BUILD, *files]).returncode == -9
    levels, decoded = build_cache(files)
    assert levels.tolist() == list(range(200))
    assert 80 <= len(decoded) <= 130


def test_concurrent_builds_decode_once(files):
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        runs = [
            pool.submit(build_cache, files, before_decode=lambda _: time.sleep(0.001))
            for _ in range(2)
        ]
    assert sorted(len(run.result()[1]) for run in runs) == [0, 200]
    assert all(run.result()[0].tolist() == list(range(200)) for run in runs)


@pytest.mark.parametrize("name", ["pixels", "stamps"])
def test_truncated_cache_is_rebuilt(files, tmp_path, monkeypatch, name):
    monkeypatch.setenv("SEVJAX_CACHE", str(tmp_path / "cache"))
    build_cache(files)
    os.truncate(next((tmp_path / "cache").rglob(name)), 50)
    assert build_cache(files)[0].tolist() == list(range(200))


def test_unwritable_cache_error_names_environment_variable(files, monkeypatch):
    monkeypatch.setenv("SEVJAX_CACHE", files[0])
    with pytest.raises(InputError, match="SEVJAX_CACHE"):
        build_cache(files)


def test_loading_is_read_only_and_fingerprint_ignores_location(
    write_source, load_source, replace_text, tmp_path
):
    root = write_source("table")

    def get_mtimes():
        return {path: path.stat().st_mtime_ns for path in [root, *root.rglob("*")]}

    before, fingerprint = get_mtimes(), load_source("table", root).fingerprint
    assert get_mtimes() == before
    copy = shutil.copytree(root, tmp_path / "copy", copy_function=shutil.copyfile)
    assert load_source("table", copy, image_size=8).fingerprint == fingerprint
    assert load_source("table", copy, split_seed=1).fingerprint != fingerprint
    replace_text(copy / "labels.csv", "train,0", "train,1")
    assert load_source("table", copy).fingerprint != fingerprint


def test_bad_images_are_listed_or_counted(write_source, load_source, source_contents):
    root = write_source("table")
    complete = load_source("table", root)
    (root / "scans/1.png").unlink()
    (root / "scans/33.png").unlink()
    (root / "scans/2.png").write_text("")
    for _ in range(2):
        with pytest.raises(InputError, match=r"(?s)/2\.png.*/1\.png.*/33\.png.*skip_bad_images"):
            load_source("table", root)
    data = load_source("table", root, skip_bad_images=True)
    assert data.build_summary()["left_out"] == {"missing": 2, "unreadable": 1}
    for name, split in data.splits.items():
        assert set(source_contents.rows(split)) == set(
            source_contents.rows(complete.splits[name])
        ) - {1, 2, 33}


BUILD_WITH_FILE_SIZE_LIMIT = """
import resource, sys
import numpy as np
from sevjax.data.images import cache
from sevjax.errors import InputError
max_bytes, files = int(sys.argv[1]), sys.argv[2:]
resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes))
try:
    cache.load_cached_images(files, files, lambda row: np.zeros((8, 8, 1), np.uint8), 8, 1)
except InputError as error:
    print(error)
"""


@pytest.mark.parametrize("max_bytes", [5000, 10_000], ids=["signatures", "pixels"])
def test_failed_write_reports_required_size_in_fitting_unit(files, max_bytes):
    command = [sys.executable, "-B", "-c", BUILD_WITH_FILE_SIZE_LIMIT, str(max_bytes), *files]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "(File too large). It needs 20.8kB" in result.stdout  # 200 × (64 + 40) bytes.
    assert build_cache(files)[0].tolist() == list(range(200))


@pytest.mark.skipif(not hasattr(os, "posix_fallocate"), reason="needs posix_fallocate")
def test_memory_map_never_allocates_disk_blocks(files, tmp_path, monkeypatch):
    """On a full disk, a store into a memory map or a read of a tmpfs hole raises SIGBUS."""
    monkeypatch.setenv("SEVJAX_CACHE", str(tmp_path / "cache"))
    memmap, modes = np.memmap, []

    def record_mode(path, dtype, mode, **options):
        modes.append(mode)
        return memmap(path, dtype, mode, **options)

    monkeypatch.setattr(np, "memmap", record_mode)
    for row in range(100):
        (tmp_path / str(row)).unlink()
    build_cache(files, size=64)
    status = next((tmp_path / "cache").rglob("pixels")).stat()
    assert 512 * status.st_blocks >= status.st_size
    assert modes == ["r"]
