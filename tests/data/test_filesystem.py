import os
import threading
import time

import pandas as pd

from sevjax.data import filesystem
from sevjax.data.filesystem import walk_files
from sevjax.data.images.files import locate_images


def test_only_slow_lookups_use_threads(monkeypatch):
    def look_up(item):
        time.sleep(0.001)
        return item, threading.get_ident()

    items, threads = zip(*filesystem.map_lookups(look_up, range(301)), strict=True)
    assert items == tuple(range(301))
    assert len(set(threads)) > 2
    monkeypatch.setattr(filesystem, "SLOW_LOOKUP_SECONDS", 10)
    assert {thread for _, thread in filesystem.map_lookups(look_up, range(40))} == {threads[0]}


def test_images_are_located_without_stat_per_file(tmp_path, monkeypatch):
    (tmp_path / "images").mkdir()
    files = [tmp_path / "images" / f"{row}.png" for row in range(50)]
    for file in files[1:]:
        file.touch()
    files[0].symlink_to(files[1])
    stat_paths, stat = [], os.stat
    monkeypatch.setattr(
        os, "stat", lambda path, **options: stat_paths.append(path) or stat(path, **options)
    )
    assert locate_images(tmp_path, pd.Series([file.name for file in files])) == [*map(str, files)]
    assert stat_paths == [str(files[0])]


def test_walk_files_is_sorted_and_skips_symlink_cycles(tmp_path):
    for name in "a/b/1", "a/c", "a.txt", "b/2":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a/b/up").symlink_to(tmp_path / "a")
    (tmp_path / "c").symlink_to(tmp_path / "b")
    paths = [os.path.relpath(file, tmp_path) for file in walk_files(tmp_path)]
    assert paths == ["a/b/1", "a/c", "a.txt", "b/2", "c/2"]
