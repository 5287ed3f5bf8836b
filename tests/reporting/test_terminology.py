"""Tests the terms, the expanded plot and the binary-task omissions of the rendered outputs."""

import re

import numpy as np
import pytest

import sevjax
from sevjax.reporting.clinical_export import write_clinical_tables
from sevjax.reporting.page import build_page
from sevjax.reporting.summary import format_comparison
from sevjax.scoring.page import write_page

RNG = np.random.default_rng(0)
CLASSES = RNG.integers(2, size=200)
POSITIVE_PROBABILITY = 0.3 * CLASSES + 0.7 * RNG.random(200)
PROBABILITIES = np.column_stack([1 - POSITIVE_PROBABILITY, POSITIVE_PROBABILITY])
BINARY_INPUTS = {
    "two classes": (PROBABILITIES, CLASSES, ["Normal", "Pneumonia"]),
    "one label": (PROBABILITIES[:, 1:], CLASSES[:, None], ["Pneumonia"]),
}


def render_text(report):
    """Returns the text of the page, including that of its plots, and the terminal summary."""
    body = build_page(report).render_html().partition("<body>")[2]
    return re.sub(r"<[^>]*>", " ", body) + sevjax.format_summary(report)


@pytest.fixture(scope="module")
def report(make_tables):
    predictions, truth = make_tables(400)
    truth["sex"] = ["F", "M"] * 200
    return sevjax.score(predictions, truth, "chexpert", bootstrap=20, group_by=["sex"])


def test_sections_use_standard_terms(report):
    assert re.findall(r"<h2[^>]*>(.*?)</h2>", build_page(report).render_html()) == [
        "Discrimination",
        "Diagnostic accuracy",
        "Subgroup analysis by sex",
        "Cohort",
        "Error analysis",
        "Calibration",
        "Selective prediction",
        "Decision curve analysis",
        "Decision rules",
    ]


def test_exported_tables_use_standard_terms(report, tmp_path):
    write_clinical_tables(tmp_path / "tables.md", report)
    text = (tmp_path / "tables.md").read_text("utf-8")
    assert "| label | threshold | model | treat all |" in text
    assert "**Cohort characteristics (examples)**" in text and "**Subgroup performance**" in text
    assert not re.search(r"\bimages?\b", text)


def test_scored_table_is_described_as_examples(report):
    text = render_text(report)
    assert "400 examples" in text and not re.search(r"\bimages?\b", text, re.IGNORECASE)


def test_guarantee_is_not_called_a_promise(make_tables):
    policy = sevjax.calibrate(*make_tables(400), max_missed=0.3)
    text = render_text(sevjax.score(*make_tables(400, seed=1), policy=policy))
    assert "Guarantees and their cost" in text
    assert not re.search(r"promise|\bprice|\bimages?\b", text, re.IGNORECASE)


@pytest.mark.parametrize(("are_classes", "title"), [(False, "ROC curve"), (True, "Errors by")])
def test_plot_precedes_every_table_and_collapsed_section(are_classes, title, tmp_path):
    predictions = PROBABILITIES.argmax(axis=1) if are_classes else PROBABILITIES
    write_page(tmp_path / "page.html", sevjax.score(predictions, CLASSES))
    html = (tmp_path / "page.html").read_text("utf-8")
    assert html.index(title) < html.index("<svg") < min(map(html.index, ("<table", "<details")))


@pytest.mark.parametrize("name", BINARY_INPUTS)
def test_binary_task_omits_hierarchy_metrics(name):
    predictions, truth, labels = BINARY_INPUTS[name]
    report = sevjax.score(predictions, truth, labels=labels)
    comparison = sevjax.compare(
        [predictions, predictions], truth=truth, labels=labels, bootstrap=20
    )
    text = render_text(report) + format_comparison(comparison)
    assert "200 examples, binary" in text and "soe" in report["rules"]["crm"]
    for term in "distance", "SoE", "per error", "Costliest confusions", "Severity by label":
        assert term not in text
    assert "hierarchy" not in sevjax.format_summary(report) and "does best on" not in text


@pytest.mark.parametrize("costs", [None, np.array([[0, 1], [5, 0]])])
def test_two_classes_show_error_costs_only_with_cost_matrix(costs):
    text = sevjax.format_summary(sevjax.score(PROBABILITIES, CLASSES, costs=costs))
    assert ("per error" in text) == ("Worst cases" in text) == (costs is not None)
    assert ("Costliest confusions" in text) == ("By label" in text) == (costs is not None)


def test_one_label_summary_counts_misses_and_false_alarms():
    predictions, truth, labels = BINARY_INPUTS["one label"]
    report = sevjax.score(predictions, truth, labels=labels)
    metrics = report["rules"]["crm"]["per_label"]["Pneumonia"]
    counts = f"{metrics['misses']} +{metrics['false_alarms']}"
    pattern = rf"misses +false alarms\n +Pneumonia .* {counts}\n"
    assert re.search(pattern, sevjax.format_summary(report))


def test_two_class_comparison_shows_cost_per_error_with_harms():
    always_normal = np.tile([0.99, 0.01], (200, 1))
    comparison = sevjax.compare(
        [always_normal, PROBABILITIES],
        truth=CLASSES,
        labels=["Normal", "Pneumonia"],
        harm={"Pneumonia": 5},
        bootstrap=20,
    )
    assert "per error" in format_comparison(comparison)


@pytest.mark.parametrize("class_count", [5, 6])
def test_distance_at_5_requires_more_than_five_classes(class_count):
    rng = np.random.default_rng(0)
    report = sevjax.score(rng.dirichlet(np.ones(class_count), 60), np.arange(60) % class_count)
    text = render_text(report)
    assert ("distance@5" in text) == ("top-5 distance" in text) == (class_count > 5)
    assert "distance_at" in report["rules"]["crm"]
