"""Checks the manual's Python examples, links, index and reference tables."""

import re
from pathlib import Path

import numpy as np
import pytest

import sevjax
from sevjax.config import UNRESOLVED_DEFAULTS

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
MANUAL_PAGES = sorted((ROOT / "docs").rglob("*.md"))
CONFIGURATION_PAGE = ROOT / "docs" / "reference" / "configuration.md"
PYTHON_EXAMPLES = [
    pytest.param(code, id=page.stem)
    for page in (README, *MANUAL_PAGES)
    for code in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
]


def write_feature_file():
    """Writes the output of the torch example, which is fenced as `py` so that it is not run."""
    features, row_indices = np.random.default_rng(0).normal(size=(300, 8)), np.arange(300)
    np.savez(
        "features.npz",
        features=features,
        truth=features[:, :2] + features[:, 2:4] > 1,
        labels=["Mass", "Nodule"],
        ids=row_indices,
        patients=row_indices,
        split=np.array(["train", "validation", "test"])[row_indices % 3],
    )


def find_local_links(page):
    """Returns the target path and the anchor, which may be empty, of each relative link."""
    links = re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in links]


def find_anchors(page):
    """Returns the anchors that GitHub generates for the headings of `page`."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose.lower(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}


def format_default(value):
    items = value if isinstance(value, tuple) else [value]
    return "unset" if value in (None, "", ()) else f"`{','.join(map(str, items))}`"


@pytest.mark.parametrize("code", PYTHON_EXAMPLES)
def test_python_example_prints_output_or_defines_config(code, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    if "features.npz" in code:
        write_feature_file()
    namespace = {"__name__": "example"}
    exec(code, namespace)
    assert capsys.readouterr().out or namespace["get_config"]().model.name == "custom"


@pytest.mark.parametrize(
    "page", [README, ROOT / "CHANGELOG.md", *MANUAL_PAGES], ids=lambda page: page.stem
)
def test_link_targets_and_anchors_exist(page):
    for target, anchor in find_local_links(page):
        assert target.exists(), target
        assert not anchor or anchor in find_anchors(target), f"{target}#{anchor}"


def test_readme_links_to_every_manual_page():
    linked_pages = {target for target, _ in find_local_links(README)}
    assert {page.resolve() for page in MANUAL_PAGES} <= linked_pages


def test_reference_lists_each_config_key_once_with_its_default():
    config_section = CONFIGURATION_PAGE.read_text().partition("## Python API")[0]
    rows = re.findall(r"^\| `(.*?)` \| (.*?) \| .+ \|$", config_section, re.MULTILINE)
    assert sorted(rows) == sorted(
        (key, format_default(value)) for key, value in UNRESOLVED_DEFAULTS.items()
    )


def test_reference_lists_every_public_name():
    documented_names = set(re.findall(r"`(\w+)`", CONFIGURATION_PAGE.read_text()))
    assert set(sevjax.__all__) - {"InputError"} <= documented_names


def test_released_import_paths_resolve():
    from sevjax.config import default_config, load_config, resolve
    from sevjax.reporting.clinical_export import write_clinical_tables
    from sevjax.scoring.page import write_page
    from sevjax.sweep import product
    from sevjax.training.run import run

    assert all(map(callable, (default_config, load_config, resolve, product, run)))
    assert all(map(callable, (write_page, write_clinical_tables)))
