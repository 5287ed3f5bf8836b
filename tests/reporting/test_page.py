import copy
import html.parser
import json
import xml.etree.ElementTree as ET

import matplotlib
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score, roc_curve

import sevjax
from sevjax.cli import main
from sevjax.files.storage import write_json
from sevjax.metrics.bootstrap import generate_resampling_weights
from sevjax.scoring.page import write_page
from sevjax.tables.io import read_table

MARKUP_LABELS = ["<script>alert(1)</script>", r"$\frac{a}$", "_肺炎\x1b", '"&amp;']
MARKUP_RUN_NAME = "=1+1|<b>_a_ 50%&[x]"


class ParsedPage(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = [], [], []
        self.feed(path.read_text(encoding="utf-8"))
        self.text = " ".join(" ".join(self.texts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, text):
        self.texts.append(text)


@pytest.fixture(scope="module")
def tables(make_tables):
    predictions, truth = make_tables(400)
    truth["Sex"] = ["F", "female", "M", "Male"] * 100
    truth["Patient Age"] = ["058Y", "011M", "41.5", "411", ""] * 80
    truth["view"] = "PA"
    predictions.loc[truth["Sex"].str.startswith("M"), predictions.columns[1:]] /= 4
    return predictions, truth


@pytest.fixture(scope="module")
def report(tables):
    return sevjax.score(*tables, "chexpert", bootstrap=50)


@pytest.fixture
def render_page(tmp_path):
    def write_and_parse(content):
        write_page(tmp_path / "page.html", content)
        return ParsedPage(tmp_path / "page.html")

    return write_and_parse


def add_run_sections(report):
    detection = {"mutual_information": {"auroc": 0.97, "interval": [0.9, 1.0]}}
    uncertainty = {"aleatoric": 0.1, "epistemic": 0.00123, "mutual_information": 0.01}
    hits = {"hit_rate": 0.25, "interval": [0.1, 0.4], "per_label": {"Edema": 0.25}}
    sigma = {"count": 9, "start_over_prior": 0.1, "mean_log_move": 0.77}
    history = [
        {"phase": phase, "epoch": epoch, "nll": 3 / epoch, "validation_loss": 4 / epoch}
        for phase, epoch in [("weights", 1), ("weights", 2), ("variances", 1)]
    ]
    return copy.deepcopy(report) | {
        "data": {"name": "phantoms", "notice": "Synthetic data."},
        "model": "lenet5",
        "loss": "bce",
        "inference": {
            "method": "mean_field",
            "beta": 0.01,
            "sigma": sigma | {"over_prior": {"10%": 0.1, "50%": 0.2, "90%": 0.3}},
            "r_hat": {"median": 1.001, "max": 1.234},
        },
        "uncertainty": uncertainty,
        "unfamiliar": {
            "clean": uncertainty | {"auroc": None},
            "foreign": uncertainty | {"detection": detection},
        },
        "localisation": {"findings": 8, "peak": hits, "centre": hits},
        "history": history,
        "kept_epochs": history[1:],
        "environment": {},
    }


def test_roc_curves_match_scikit_learn_including_ties(tables, report):
    predictions, truth = tables
    curves = report["curves"]["roc"]
    for label, recall in curves["recall"].items():
        expected = np.interp(
            curves["false_alarm_rate"], *roc_curve(truth[label], predictions[label])[:2]
        )
        np.testing.assert_allclose(recall, expected, atol=1e-3)
    assert len(curves["recall"]) == 4


def test_miss_cost_curve_matches_report_at_each_cost(tables, report):
    curves = report["curves"]["miss_cost"]
    rescored, index = sevjax.score(*tables, "chexpert", miss_cost=10), curves["miss_cost"].index(10)
    for rule, counts in curves["rules"].items():
        by_label = pd.DataFrame(rescored["rules"][rule]["per_label"]).T
        for kind in "misses", "false_alarms":
            assert counts[kind][index] == pytest.approx(by_label[kind].sum() / 400)


def test_subgroup_metrics_match_scoring_its_rows_separately(tables, report):
    sizes = {
        column: {name: group["examples"] for name, group in groups.items()}
        for column, groups in report["groups"].items()
    }
    assert sizes == {
        "sex": {"female": 200, "male": 200},
        "age": {"under 20": 80, "40 to 59": 160, "not recorded": 160},
    }
    predictions, truth = (table[np.arange(400) % 4 >= 2] for table in tables)
    separate, male = sevjax.score(predictions, truth, "chexpert"), report["groups"]["sex"]["male"]
    for key in "severity", "recall", "precision":
        assert male[key] == pytest.approx(separate["rules"]["crm"][key])
    labels = report["labels"]
    assert male["auroc"] == pytest.approx(roc_auc_score(truth[labels], predictions[labels]))
    assert male["intervals"]["auroc"][0] < male["auroc"] < male["intervals"]["auroc"][1]


def test_run_page_starts_with_overview_and_is_self_contained(tables, report, render_page):
    run = add_run_sections(report)
    parsed = render_page(run)
    truth = tables[1][report["labels"]].to_numpy()
    tree = sevjax.load_hierarchy("chexpert", report["labels"])
    all_negative = np.mean(sevjax.severity(0 * truth, truth, tree))
    fragments = [
        "Synthetic data.",
        f"of {truth.sum()} findings",
        f"against {all_negative:.2f} per example",
    ]
    fragments += ["detects 1 of 1", "Its subgroups differ", "ROC curves"]
    fragments += [
        "Errors by hierarchy node",
        "0.00123",
        "0.97 [0.90, 1.00]",
        "all 8 findings",
        "(tempered)",
    ]
    offsets = [parsed.text.index(text) for text in [*fragments, "moved by 0.77", "max 1.234"]]
    assert offsets == sorted(offsets) and parsed.tags.count("svg") == 11
    links = [value for name, value in parsed.attributes if name.endswith(("href", "src"))]
    assert all(link.startswith(("#", "data:,")) for link in links)
    assert not {"img", "image", "script"} & set(parsed.tags)
    summary = sevjax.format_summary(run)
    assert len(summary.splitlines()) <= 24 and "referring 20%" in summary
    assert "Worst cases" in sevjax.format_summary(report) and "Worst cases" not in summary


def test_label_names_are_escaped_in_page_and_figures(make_tables, tmp_path):
    predictions, truth = (table.set_axis(["id", *MARKUP_LABELS], axis=1) for table in make_tables())
    predictions["id"] = truth["id"] = "<img src=x>" + predictions["id"]
    with matplotlib.rc_context({"text.usetex": True, "svg.fonttype": "path"}):
        write_page(
            tmp_path / "page.html", sevjax.score(predictions, truth), tmp_path / "figures", True
        )
    parsed = ParsedPage(tmp_path / "page.html")
    assert not {"script", "img"} & set(parsed.tags) and "<img src=x>0_" in parsed.text
    texts = {
        text.strip() for text in ET.parse(tmp_path / "figures/hierarchy.svg").getroot().itertext()
    }
    assert {label.strip("\x1b") for label in MARKUP_LABELS} <= texts
    assert (tmp_path / "figures/roc.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize(
    ("predictions", "truth", "task", "expected"),
    [
        ([[0.9, 0.1]], [[1, 0]], "multi-label", "found 1 of 1"),
        ([[0.0, 0.0], [0.0, 1.0]], [[0, 0], [0, -1]], "multi-label", "found 0 of 0"),
        ([[1.0, 0.0], [0.0, 1.0]], [[1, 0], [0, 1]], "single-label", "got 2 of 2"),
    ],
)
def test_page_renders_with_undefined_metrics(predictions, truth, task, expected, render_page):
    run = add_run_sections(
        sevjax.score(np.array(predictions), np.array(truth), task=task, bootstrap=20)
    )
    row = {"name": "a", "model": "m", "inference": "i", "loss": "l", "config": {}, "report": run}
    assert expected in render_page(run | {"history": [], "localisation": None}).text
    assert "2 runs" in render_page({"rows": [row, row | {"name": "b"}]}).text


def test_plots_are_truncated_for_1000_labels(render_page):
    rng = np.random.default_rng(0)
    tree = {str(label): f"group {label // 10}" for label in range(1000)}
    parsed = render_page(
        sevjax.score(rng.dirichlet(np.ones(1000), 300), rng.integers(1000, size=300), tree)
    )
    assert "Of 1,100 nodes, only those with most errors" in parsed.text
    assert parsed.tags.count("text") < 500 and parsed.tags.count("tr") > 1000


@pytest.fixture
def runs(report, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate([MARKUP_RUN_NAME, "plain"]):
        run = add_run_sections(report)
        run["rules"]["crm"]["severity"] = 1 + seed
        write_json(tmp_path / name / "report.json", run)
        write_json(tmp_path / name / "config.json", {"model": {"name": "lenet5"}, "seed": seed})
    assert main(["grid", MARKUP_RUN_NAME, "plain", "--out", "grid.json"]) == 0


def test_grid_page_and_tables_escape_run_names(runs, tmp_path):
    tables = [f"--table=t.{suffix}" for suffix in ("md", "csv", "tex")]
    assert main(["grid", "grid.json", "--html", "grid.html", *tables]) == 0
    parsed = ParsedPage(tmp_path / "grid.html")
    assert f"{MARKUP_RUN_NAME} makes the least severe" in parsed.text and "b" not in parsed.tags
    markdown, latex = ((tmp_path / name).read_text("utf-8") for name in ("t.md", "t.tex"))
    assert r"| =1+1\|\<b\>\_a\_ 50%\&\[x\] | lenet5 | mean_field |" in markdown
    assert r"=1+1\textbar{}\textless{}b\textgreater{}\_a\_ 50\%\&{[}x] & lenet5" in latex
    assert "1.500 ± 0.707" in markdown and latex.isascii()
    assert markdown.startswith("Synthetic data.") and latex.startswith("Synthetic data.")
    csv_table = read_table(tmp_path / "t.csv")
    assert csv_table[["name", "crm_severity"]].to_numpy().tolist() == [
        [MARKUP_RUN_NAME, "1"],
        ["plain", "2"],
    ]
    assert "\n'=1+1" in (tmp_path / "t.csv").read_text()


def test_incomparable_runs_have_no_best_run(runs, tmp_path, render_page):
    grid = json.loads((tmp_path / "grid.json").read_text("utf-8"))
    grid["rows"][0]["report"]["miss_cost"] = 1
    text = render_page(grid).text
    assert "do not compare" in text and "least severe mistakes;" not in text


def test_report_command_is_deterministic_and_overwrites_only_its_page(runs, tmp_path, capsys):
    assert main(["report", "plain"]) == 0
    first = (tmp_path / "plain/report.html").read_bytes()
    assert main(["report", "plain/report.json"]) == 0
    assert (tmp_path / "plain/report.html").read_bytes() == first
    (tmp_path / "grid.html").write_text("user content")
    write_json(tmp_path / "other.json", {"format": 1})
    for command_line, message in {
        "report grid.json": "no record of writing it",
        "report plain --html plain/truth.csv": "already an input",
        "report plain --figures grid.json": "is a file",
        "report plain/config.json": "has format None",
        "report other.json": "other.json is not a model's report",
        "report grid.html": "not valid JSON",
        "report absent": "absent does not exist",
        "grid plain/report.json": "or a grid",
        "grid grid.json --out grid.json": "already an input",
        "grid plain --table plain/predictions.csv": "already an input",
        "grid grid.json --table t.xlsx": ".md, .csv or .tex",
    }.items():
        assert main(command_line.split()) == 1 and message in capsys.readouterr().err, command_line
    assert (tmp_path / "grid.html").read_text() == "user content"


def test_no_finding_is_not_counted_as_a_finding(render_page):
    decisions = np.array([[1, 0], [1, 0], [1, 0], [0, 1], [0, 1], [0, 1]])
    truth = np.array([[1, 0], [1, 0], [0, 1], [0, 1], [0, 0], [0, 0]])
    report = sevjax.score(decisions, truth, labels=["No Finding", "=1+1<b>"], bootstrap=20)
    assert report["findings"]["recall"] == pytest.approx(1 / 2)
    assert report["findings"]["precision"] == pytest.approx(1 / 3)
    parsed = render_page(report)
    assert "50.0% of findings are found 95% CI" in parsed.text
    assert "found 1 of 2 findings and missed 1. It raised 2 false alarms." in parsed.text
    assert "findings referred" in parsed.text
    assert "=1+1<b>" in parsed.text and "b" not in parsed.tags


def test_subgroup_interval_matches_bootstrap_of_its_rows(tables, report):
    predictions, truth = (table[report["labels"]].to_numpy() for table in tables)
    (weights,) = generate_resampling_weights(np.arange(400), 50, seed=0)
    male = np.arange(400) % 4 >= 2
    replicates = [
        roc_auc_score(truth[male], predictions[male], sample_weight=row) for row in weights[male].T
    ]
    interval = report["groups"]["sex"]["male"]["intervals"]["auroc"]
    np.testing.assert_allclose(
        interval, np.mean(replicates) + np.std(replicates) * np.array([-2, 2]), atol=0.01
    )
