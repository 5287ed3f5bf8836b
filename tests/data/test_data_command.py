import json
from pathlib import Path

from PIL import Image

from sevjax.cli import main


def test_command_writes_counts_and_contact_sheet(write_source, replace_text, tmp_path, capsys):
    root = write_source("table")
    replace_text(root / "labels.csv", "Mass", r"$\mass$")
    figure_path, json_path = tmp_path / "sheet.png", tmp_path / "counts.json"
    flags = ["--name=table", "--config.data.image_size=16", f"--contact-sheet={figure_path}"]
    assert main(["data", str(root), *flags, f"--json={json_path}"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert lines[-1][:3] == ["The", "image", "cache"] and Path(lines[-1][3]).is_dir()
    assert ["images", "28", "4", "8"] in lines
    assert ["patients", "14", "2", "4"] in lines
    assert [r"$\mass$", "14", "2", "4", "#" * 24] in lines
    assert json.loads(json_path.read_text())["label_counts"]["test"]["Nodule"] == 3
    assert str(tmp_path) not in json_path.read_text()
    with Image.open(figure_path) as image:
        assert image.width > 1000


def test_errors_exit_nonzero_and_preserve_inputs(write_source, replace_text, capsys):
    root = write_source("table")
    command = ["data", str(root), "--name=table", "--image-size=16"]
    image = root / "scans" / "0.png"
    content = image.read_bytes()
    assert main([*command, f"--contact-sheet={image}"]) == 1
    assert image.read_bytes() == content
    image.unlink()
    assert main(command) == 1
    assert "0.png: not found" in capsys.readouterr().err
    assert main([*command, "--config.data.skip_bad_images=True"]) == 0
    assert "Left out: 1 missing." in capsys.readouterr().out
    replace_text(root / "tree.csv", "Nodule", "Nodules")
    assert main([*command, "--skip-bad-images", f"--hierarchy={root / 'tree.csv'}"]) == 1
    assert "Nodule" in capsys.readouterr().err


def test_custom_data_error_suggests_name_flag(write_source, capsys):
    root = write_source("table")
    for path in root, root / "labels.csv":
        assert main(["data", str(path)]) == 1
        assert "--name table" in capsys.readouterr().err
