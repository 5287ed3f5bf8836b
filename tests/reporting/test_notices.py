import numpy as np

import sevjax
from sevjax.reporting.grid_tables import format_grid, write_grid_tables

RNG = np.random.default_rng(0)
PROBABILITIES, TRUTH = RNG.random((12, 2)), RNG.integers(0, 2, (12, 2))


def test_single_patient_withholds_severity_interval_and_widens_recall_interval():
    report = sevjax.score(PROBABILITIES, TRUTH, patients=["a"] * 12, bootstrap=100)
    intervals = report["intervals"]["rules"]["crm"]
    assert intervals["severity"] is None and np.ptp(intervals["recall"]) > 0.9
    assert "fewer than 5 patients" in " ".join(sevjax.format_summary(report).split())


def test_incomparable_runs_have_a_notice_in_every_format(tmp_path):
    names = dict.fromkeys(("name", "model", "inference", "loss"), "x")
    reports = (sevjax.score(PROBABILITIES, TRUTH, miss_cost=cost) for cost in (1, 3))
    grid = {"rows": [names | {"config": {}, "report": report} for report in reports]}
    write_grid_tables(tmp_path / "grid.md", grid)
    assert "do not compare" in format_grid(grid)
    assert "do not compare" in (tmp_path / "grid.md").read_text()
