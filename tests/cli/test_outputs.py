"""Tests that every command overwrites only its own unmodified output."""

import argparse
import contextvars
import io
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import sevjax.sweep
from sevjax.cli import build_parser, main
from sevjax.cli._outputs import FIGURE_NAMES, protect_outputs
from sevjax.errors import InputError
from sevjax.experiment.grids import build_grid
from sevjax.experiment.run_directory import RunDirectory
from sevjax.files.storage import read_json, write_text
from sevjax.reporting.page import build_page

SCORE = "score --predictions run/predictions.csv --truth run/truth.csv"
COMPARE = "compare --predictions run/predictions.csv run/predictions.csv --truth run/truth.csv"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parents[1] / "stored_run", tmp_path / "run")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_rejected(capsys):
    def run_and_get_stderr(command_line):
        assert main(command_line.split()) == 1
        return capsys.readouterr().err

    return run_and_get_stderr


def write_guarded(command, name, text="output", force=False, before_write=lambda: None, **outputs):
    """Simulates a `command` that declares its outputs, then writes `text` to `name`."""

    def run_command():
        files = [] if {"directories", "default_files"} & outputs.keys() else [name]
        protect_outputs(argparse.Namespace(command=command, force=force), files, **outputs)
        before_write()
        write_text(name, text)

    contextvars.copy_context().run(run_command)
    assert Path(name).read_text() == text


@pytest.mark.parametrize(
    ("command_line", "name"),
    [
        (f"{SCORE} --json", "user.csv"),
        (f"{SCORE} --html", "user.html"),
        (f"{SCORE} --figures", "directory/roc.pdf"),
        (f"{COMPARE} --json", "user.json"),
        ("grid run --out", "user.json"),
        ("grid run --table", "labels.csv"),
        ("grid run --html", "user.html"),
        ("grid run --figures", "directory/severity_by_run.svg"),
        ("report run --html", "user.html"),
        ("report run --figures", "directory/hierarchy.svg"),
        ("predict run x.png --out", "user.csv"),
        ("predict run x.png --out new.csv --pictures", "directory/1_x_cam.png"),
        ("data --name phantoms --json", "user.json"),
        ("data --name phantoms --contact-sheet", "user.png"),
        ("sweep --config absent.py --out", "user.json"),
        ("sweep --config absent.py --workdir", "directory/grid.html"),
    ],
)
def test_output_flag_rejects_unrecorded_file_before_any_work(
    command_line, name, run_rejected, tmp_path
):
    Path("directory").mkdir()
    Path(name).write_text("user content")
    before = sorted(tmp_path.rglob("*"))
    message = run_rejected(f"{command_line} {Path(name).parts[0]}")
    assert f"{name} exists" in message and "--force" in message
    assert Path(name).read_text() == "user content" and sorted(tmp_path.rglob("*")) == before


def test_every_command_with_outputs_has_force_flag():
    (commands,) = build_parser()._subparsers._group_actions
    for name, parser in commands.choices.items():
        flags = parser._option_string_actions.keys()
        assert ("--force" in flags) == bool(flags & {"--out", "--json", "--html", "--table"}), name


def test_figure_names_include_every_plot(deterministic_run):
    pages = map(
        build_page, (read_json(deterministic_run / "report.json"), build_grid([deterministic_run]))
    )
    plot_names = {
        plot.name for page in pages for section in page.sections for plot in section.plots
    }
    assert len(plot_names) > 10 and not plot_names - set(FIGURE_NAMES)


def test_command_overwrites_its_output_unless_modified(run_rejected):
    command_line = "grid run --table t.csv --out g.json"
    assert main(command_line.split()) == main(command_line.split()) == 0
    original = Path("t.csv").read_text()
    assert original.startswith("name,model,") and len(original.splitlines()) == 2
    Path("t.csv").write_text(original.replace("custom", "checked"))
    assert "t.csv was changed" in run_rejected(command_line)
    assert "written by sevjax grid" in run_rejected(f"{SCORE} --json g.json")
    assert main([*command_line.split(), "--force"]) == main(command_line.split()) == 0
    assert Path("t.csv").read_text() == original


def test_predict_does_not_overwrite_edited_table(run_rejected, deterministic_run):
    Path("model").symlink_to(deterministic_run)
    Image.new("L", (16, 16)).save("x.png")
    command_line = "predict model x.png --out out.csv"
    assert main(command_line.split()) == 0
    header, row = Path("out.csv").read_text().splitlines()
    Path("out.csv").write_text(f"{header},checked\n{row},yes\n")
    assert "was changed" in run_rejected(command_line) and "yes" in Path("out.csv").read_text()


@pytest.mark.parametrize(
    "name",
    [*map(str, RunDirectory(Path()).protected_files), "checkpoints/weights/3/notes/metadata"],
)
def test_force_does_not_overwrite_run_files(name):
    Path("link").symlink_to("run")
    for directory in "run", "link", "run/../run":
        with pytest.raises(InputError, match="a run's own files"):
            write_guarded("score", f"{directory}/{name}", force=True)


def test_force_does_not_overwrite_input_through_links():
    write_guarded("grid", "in.json")
    os.link("in.json", "hard.json")
    Path("soft.json").symlink_to("in.json")
    for name in "in.json", "hard.json", "soft.json":
        with pytest.raises(InputError, match="already an input"):
            write_guarded("grid", name, force=True, inputs=["in.json"])


def test_only_recorded_outputs_are_overwritten_in_data_directory():
    Path("labels.csv").write_text("user content")
    for text in "first", "second":
        write_guarded("data", "counts.json", text, inputs=["."])
    with pytest.raises(InputError, match="never overwritten"):
        write_guarded("data", "labels.csv", force=True, inputs=["."])


def test_edit_during_command_is_not_overwritten():
    write_guarded("predict", "out.csv")
    with pytest.raises(InputError, match="was changed"):
        write_guarded(
            "predict", "out.csv", before_write=lambda: Path("out.csv").write_text("reviewed")
        )
    assert Path("out.csv").read_text() == "reviewed"


@pytest.mark.parametrize("directory", ["figures", "."])
def test_each_file_in_output_directory_is_guarded(directory):
    outputs = {"directories": {directory: ["a.svg"]}}
    write_text(f"{directory}/undeclared.svg", "user content")
    for text in "first", "second":
        write_guarded("score", f"{directory}/a.svg", text, **outputs)
    with pytest.raises(InputError, match="no record"):
        write_guarded("score", f"{directory}/undeclared.svg", **outputs)
    assert directory == "." or len(list(Path(directory).iterdir())) == 2


def test_empty_file_and_moved_output_can_be_overwritten():
    write_text("here/out.json", "")
    write_guarded("score", "here/out.json")
    shutil.move("here", "there")
    write_guarded("score", "there/out.json", "again")


@pytest.mark.parametrize(
    ("name", "message"),
    [("run", "is a directory"), ("run/truth.csv/x", "is a file"), ("pipe", "not")],
)
def test_path_that_cannot_be_a_regular_file_is_rejected(name, message):
    os.mkfifo("pipe")
    with pytest.raises(InputError, match=message):
        write_guarded("score", name, force=True)


def test_default_page_is_overwritten_unless_modified(deterministic_run):
    shutil.copytree(deterministic_run, "new")
    legacy_page = "<!doctype html><title>sevjax report: 8 images</title>"
    Path("run/report.html").write_text(legacy_page)
    write_guarded("score", "scored.html")
    for page in "run/report.html", "new/report.html", "scored.html":
        write_guarded("report", page, "redrawn", default_files=[page])
    write_guarded("score", "scored.html")
    shutil.copytree(deterministic_run, "edited")
    with Path("edited/report.html").open("a") as page:
        page.write("<p>Reviewed.</p>")
    with pytest.raises(InputError, match="was changed"):
        write_guarded("report", "edited/report.html", default_files=["edited/report.html"])


def test_sweep_overwrites_unrecorded_grid_of_version_0_1(monkeypatch):
    result = sevjax.sweep.SweepResult([Path("run")], {})
    monkeypatch.setattr(sevjax.sweep, "run_sweep", lambda *_, **__: result)
    monkeypatch.setattr(
        "sevjax.reporting.page.write_html", lambda path, _: write_text(path, "page")
    )
    write_text("all/grid.json", '{\n "format": 1,\n "rows": []\n}')
    command_line = "sweep --config c.py --workdir all"
    assert main(command_line.split()) == main(command_line.split()) == 0
    assert "custom" in Path("all/grid.json").read_text()


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_tree_falls_back_to_ascii_on_non_utf8_stdout(encoding, monkeypatch):
    Path("tree.csv").write_text("label,parent\nA,\n肺炎,A\nB,A\n", encoding="utf-8")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding))
    assert main(["tree", "tree.csv"]) == 0
    text = sys.stdout.buffer.getvalue().decode(encoding)
    assert r"|-- \u80ba\u708e" in text and "`-- B" in text


def test_broken_pipe_exits_141_without_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "sevjax", "tree", "chexpert"]
    process = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (process.returncode, process.stderr) == (141, b"")
