import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from sevjax.cli import main
from sevjax.data.decoding import Split
from sevjax.experiment.checksums import compute_image_checksum
from sevjax.experiment.grids import build_grid, read_run_row, write_grid
from sevjax.experiment.redaction import BUILTIN_HIERARCHIES
from sevjax.files.storage import write_json
from sevjax.metrics.comparability import are_comparable
from sevjax.reporting.grid_tables import build_seed_table, format_grid, write_grid_tables
from sevjax.reporting.page import write_html
from sevjax.tables.hierarchies import BUNDLED_TREES, FLAT, ICD10

ROOT = Path(__file__).parents[2]
RESULTS = [
    *("bayesian_vs_deterministic", "gpu_training", "mnist", "paper_ablation", "severity_grid"),
    "uncertainty",
]


@pytest.fixture
def copy_stored_run(tmp_path, monkeypatch):
    """Copies the format 1 run, setting values given as {"file/key/key": value}."""
    monkeypatch.chdir(tmp_path)

    def copy_run(name, changes=()):
        directory = shutil.copytree(ROOT / "tests/stored_run", tmp_path / name)
        for key_path, value in dict(changes).items():
            file, *keys, last = key_path.split("/")
            section = content = json.loads((directory / f"{file}.json").read_text())
            for key in keys:
                section = section[int(key) if key.isdigit() else key]
            section[last] = value
            write_json(directory / f"{file}.json", content)
        return directory

    return copy_run


def build_legacy_grid(*directories):
    """Returns the grid of these runs as the first release wrote it."""
    rows = list(map(read_run_row, directories))
    for row in rows:
        del row["checksums"], row["report"]["nodes"], row["report"]["worst_cases"]
    return {"format": 1, "rows": rows}


def export_grid(grid, directory):
    write_html(directory / "grid.html", grid)
    for suffix in "md", "csv", "tex":
        write_grid_tables(directory / f"grid.{suffix}", grid)
    return {file.name: file.read_text() for file in directory.iterdir()} | {"": format_grid(grid)}


@pytest.mark.parametrize("is_stored", [False, True])
def test_grid_contains_no_image_id_or_path(is_stored, copy_stored_run, tmp_path):
    source = copy_stored_run(
        "-home-Doe-scans_seed0",
        {
            "config/data/dir": "/home/Doe/scans",
            "config/data/hierarchy": "Doe_tree",
            "config/data/a_later_setting": "Doe.csv",
            "config/model/weights": r"C:\Doe\w.safetensors",
            "config/train/start_from": "Doe",
            "config/inference/member_runs": ["runs/Doe1", "runs/Doe2"],
            "config/evaluation/foreign_dir": "gs://Doe/letters",
            "report/notes": ["Columns not scored as labels: Doe."],
            "report/worst_cases/0/id": "Doe_Jane_1961/1.png",
            "report/groups": {"referrer": {"Doe": {"examples": 1}}},
            "report/a_later_part": "Doe",
        },
    )
    if is_stored:
        write_json("old.json", build_legacy_grid(source) | {"failed": ["bce_-home-Doe", "hxe"]})
    grid = build_grid(["old.json" if is_stored else source])
    write_grid("out/grid.json", grid)
    texts = export_grid(grid, tmp_path / "out")
    assert len(texts) == 6 and not [name for name, text in texts.items() if "Doe" in text]
    assert len(set(grid["rows"][0]["config"]["inference"]["member_runs"])) == 2
    assert ("hxe" in grid.get("failed", ())) == is_stored
    assert build_grid(["out/grid.json"]) == grid


def test_builtin_hierarchy_names_match_bundled_hierarchies():
    assert set(BUILTIN_HIERARCHIES) == {*BUNDLED_TREES, FLAT, ICD10}


def test_stored_grid_keeps_every_metric(copy_stored_run):
    legacy_grid = build_legacy_grid(copy_stored_run("run"))
    write_json("old.json", legacy_grid)
    before, after = (grid["rows"][0]["report"] for grid in (legacy_grid, build_grid(["old.json"])))
    assert before.keys() - after.keys() == {"notes", "curves", "history", "recalibration"}
    assert after == {key: before[key] for key in after}


def test_brief_grid_gives_same_page_and_tables(bayesian_run, tmp_path):
    duplicate = shutil.copytree(bayesian_run, tmp_path / "duplicate")
    full, brief = (
        build_grid([bayesian_run, duplicate], brief=is_brief) for is_brief in (False, True)
    )
    assert len(json.dumps(brief)) < len(json.dumps(full)) / 2
    assert export_grid(brief, tmp_path / "brief") == export_grid(full, tmp_path / "full")


@pytest.mark.parametrize("name", RESULTS)
def test_checked_in_results_match_command_output(name, tmp_path):
    file = ROOT / f"results/{name}.json"
    assert main(["grid", str(file), "--brief", "--out", str(tmp_path / "output.json")]) == 0
    assert (tmp_path / "output.json").read_text() == file.read_text()
    assert are_comparable(build_grid([file])["rows"])


OTHER_DATA = {"report/data/fingerprint": "other", "sevjax_run/data/pixels": 1}


@pytest.mark.parametrize(
    ("common_changes", "second_changes", "expected"),
    [
        ({}, {"config/data/dir": "moved", "config/data/hierarchy": "copy.csv"}, True),
        ({}, {"config/data/image_size": 64, "sevjax_run/data/pixels": 1}, True),
        ({}, OTHER_DATA, False),
        ({}, {"sevjax_run/data/pixels": 1}, False),
        ({"config/data/name": "chexpert"}, OTHER_DATA, True),
        ({"sevjax_run/data/test_pixels": 7}, OTHER_DATA, True),
        ({"sevjax_run/data/test_pixels": 7}, {"sevjax_run/data/test_pixels": 8}, False),
        ({}, {"report/nodes/0/parent": None}, False),
        ({}, {"report/harms": {"Mass": 3}}, False),
        ({}, {"report/miss_cost": 1}, False),
    ],
)
def test_comparability_depends_on_content(
    common_changes, second_changes, expected, copy_stored_run
):
    grid = build_grid(
        [
            copy_stored_run("a", common_changes),
            copy_stored_run("b", common_changes | second_changes),
        ]
    )
    assert are_comparable(grid["rows"]) == expected


def test_runs_on_same_data_have_equal_checksums(deterministic_run, bayesian_run):
    first, second = (
        row["checksums"] for row in build_grid([deterministic_run, bayesian_run])["rows"]
    )
    assert first == second and {"truth", "test_pixels", "prices"} <= first.keys()


def test_equal_counts_do_not_imply_equal_test_sets(copy_stored_run):
    first, second = (copy_stored_run(name, {"config/seed": seed}) for seed, name in enumerate("ab"))
    truth = pd.read_csv(second / "truth.csv")
    truth[::-1].to_csv(second / "truth.csv", index=False)
    rows = build_grid([first, second])["rows"]
    assert are_comparable(rows) and build_seed_table(rows).rows
    for ids in "other" + truth["id"], np.roll(truth["id"], 1):
        truth.assign(id=ids).to_csv(second / "truth.csv", index=False)
        grid = build_grid([first, second])
        write_grid_tables("grid.csv", grid)
        assert "do not compare" in Path("grid.csv").read_text()
        assert not build_seed_table(grid["rows"]).rows


def test_stored_grid_is_compared_by_data_fingerprint(copy_stored_run):
    write_json("old.json", build_legacy_grid(copy_stored_run("a")))
    assert are_comparable(build_grid(["old.json", copy_stored_run("b")])["rows"])
    assert not are_comparable(build_grid(["old.json", copy_stored_run("c", OTHER_DATA)])["rows"])


def test_image_checksum_depends_on_ids_but_not_row_order():
    pixels = np.arange(12, dtype=np.uint8).reshape(3, 2, 2, 1)

    def compute_checksum(ids, rows):
        ids = np.array(list(ids), object)
        return compute_image_checksum(
            Split(ids, ids, pixels, pd.DataFrame(), pixels, np.array(rows))
        )

    assert (
        compute_checksum("abc", [0, 1, 2])
        == compute_checksum("cab", [2, 0, 1])
        != compute_checksum("abc", [1, 0, 2])
    )


def test_each_run_is_shown_with_its_own_rule(copy_stored_run, tmp_path):
    grid = build_grid([copy_stored_run("a"), copy_stored_run("b")])
    report = grid["rows"][1]["report"]
    report["default_rule"] = "hedged"
    for section in report, report["intervals"]:
        section["rules"]["hedged"] = section["rules"].pop("crm")
    report["rules"]["hedged"]["severity"] = 0.123
    texts = export_grid(grid, tmp_path / "out")
    assert "0.123" in texts[""] and "under the rule crm or hedged" in texts["grid.md"]
    assert "b makes the least severe mistakes" in texts["grid.html"]
