"""Tables of a grid of runs and its cross-validation, for the terminal, the page and export."""

import collections
import json
import os
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sevjax.metrics.comparability import are_comparable
from sevjax.reporting import formatting, page_tables, summary, wording
from sevjax.reporting.clinical_tables import RATE_TITLES
from sevjax.reporting.formatting import Table, format_number, format_rate, get_estimate
from sevjax.schemas.report import DEFAULT_REFERRAL_KEY

# A grid or any of its parts: a row, a row's report, or an entry of "cross_validation".
type GridJson = Mapping[str, Any]

RUN_COLUMNS = "name", "model", "inference", "loss"
NOT_COMPARABLE_NOTICE = (
    "These runs differ in their test examples, labels, hierarchy or costs, so their metrics do "
    "not compare and no best run is named."
)
_FOLD_NOTICE = "Each fold tests different patients, so single runs compare only within a fold."


class MetricColumn(NamedTuple):
    """A metric's title and its keys in a report, where "{rule}" stands for the default rule."""

    title: str
    keys: tuple[str, ...]

    def resolve_keys(self, report: GridJson) -> list[str]:
        return [key.format(rule=report["default_rule"]) for key in self.keys]


SPREAD_COLUMNS = {
    "auroc": MetricColumn("AUROC", ("auroc", "macro")),
    "auprc": MetricColumn("AUPRC", ("auprc", "macro")),
    "severity": MetricColumn("severity", ("rules", "{rule}", "severity")),
    "micro_f1": MetricColumn("micro F1", ("rules", "{rule}", "micro_f1")),
    "ece": MetricColumn("ECE", ("calibration", "ece")),
}


def get_fold(row: GridJson) -> int | None:
    """Returns the test fold of a grid's `row`, or None if the run is not cross-validated."""
    data = row["config"].get("data", {})
    return data["fold"] if data.get("folds") else None


def are_folds_comparable(rows: Sequence[GridJson]) -> bool:
    """Returns whether all `rows` are folds of one partition, with the same costs."""
    rows_by_fold = collections.defaultdict(list)
    for row in rows:
        rows_by_fold[get_fold(row)].append(row)
    return None not in rows_by_fold and all(map(are_comparable, rows_by_fold.values()))


def build_fold_tables(grid: GridJson) -> list[Table]:
    """Returns the mean ± SD, pooled and per-label tables, or none without cross-validation."""
    experiments = grid.get("cross_validation")
    builders = _build_spread_table, _build_pooled_table, _build_pooled_label_table
    return [build(experiments) for build in builders] if experiments else []


def _build_spread_table(experiments: Sequence[GridJson]) -> Table:
    def format_spread(spread: GridJson, run_count: int) -> str:
        if spread["sd"] is None:
            return "n/a"
        suffix = f" ({spread['runs']} runs)" if spread["runs"] < run_count else ""
        return f"{spread['mean']:.3f} ± {spread['sd']:.3f}{suffix}"

    rows = []
    for entry in experiments:
        values = (format_spread(entry["spread"][key], len(entry["runs"])) for key in SPREAD_COLUMNS)
        rows.append([str(entry["name"]), f"{entry['folds']:d}", f"{len(entry['seeds'])}", *values])
    header = ["name", "folds", "seeds", *(column.title for column in SPREAD_COLUMNS.values())]
    return Table(title="Cross-validation: mean ± SD over folds and seeds", header=header, rows=rows)


def _build_pooled_table(experiments: Sequence[GridJson]) -> Table:
    columns, rows = [SPREAD_COLUMNS[key] for key in ("auroc", "auprc", "severity")], []
    for experiment in experiments:
        report = experiment["pooled"]
        counts = f"{report['examples']:,}", f"{report['intervals']['units']:,}"
        estimates = (get_estimate(report, *column.resolve_keys(report)) for column in columns)
        values = (format_number(*estimate) for estimate in estimates)
        rows.append([str(experiment["name"]), *counts, *values])
    header = ["name", "examples", "patients", *(column.title for column in columns)]
    return Table(title="Pooled out of fold, with intervals by patient", header=header, rows=rows)


def _build_pooled_label_table(experiments: Sequence[GridJson]) -> Table:
    def format_metrics(report: GridJson, label: str) -> list[str]:
        auroc = format_number(*get_estimate(report, "auroc", "per_label", label))
        rates = (format_rate(*get_estimate(report, "clinical", label, key)) for key in RATE_TITLES)
        return [f"{report['positives'][label]:,}", auroc, *rates]

    header = ["name", "label", "positives", "AUROC", *RATE_TITLES.values()]
    rows = [
        [str(experiment["name"]), label, *format_metrics(experiment["pooled"], label)]
        for experiment in experiments
        for label in experiment["pooled"]["labels"]
    ]
    return Table(title="Pooled out of fold, by label", header=header, rows=rows, text_columns=2)


def get_severity(row: GridJson) -> float:
    """Returns the severity of a run under its default rule."""
    return formatting.get_rule_metrics(row["report"])["severity"]


def get_severity_interval(report: GridJson) -> list[float] | None:
    return formatting.get_interval(report, "rules", report["default_rule"], "severity")


def join_default_rules(rows: Sequence[GridJson]) -> str:
    """Returns the default rules of the runs, such as "crm" or "crm or hedged"."""
    return " or ".join(dict.fromkeys(row["report"]["default_rule"] for row in rows))


def list_notices(rows: Sequence[GridJson]) -> list[str]:
    """Returns the notices that must appear wherever the metrics of `rows` do."""
    notices = [row["report"].get("data", {}).get("notice") for row in rows]
    if not are_comparable(rows):
        notices.append(_FOLD_NOTICE if are_folds_comparable(rows) else NOT_COMPARABLE_NOTICE)
    return list(dict.fromkeys(filter(None, notices)))


def format_grid(grid: GridJson) -> str:
    header, rows = [*RUN_COLUMNS, "AUROC", "severity"], list(map(format_grid_row, grid["rows"]))
    run_table = Table(title="Runs", header=header, rows=rows, text_columns=len(RUN_COLUMNS))
    tables = map(formatting.format_table, [run_table, *build_fold_tables(grid)[:2]])
    return "\n\n".join([*map(formatting.sanitize_text, list_notices(grid["rows"])), *tables])


def format_grid_row(row: GridJson) -> list[str]:
    metrics = row["report"]["auroc"]["macro"], get_severity(row)
    return [*(str(row[key]) for key in RUN_COLUMNS), *map(format_number, metrics)]


def build_run_table(runs: Sequence[GridJson]) -> Table:
    rows = []
    for run in runs:
        auroc = format_number(*get_estimate(run["report"], "auroc", "macro"))
        severity = format_number(get_severity(run), get_severity_interval(run["report"]))
        micro_f1 = format_number(formatting.get_rule_metrics(run["report"])["micro_f1"])
        rows.append([*(str(run[key]) for key in RUN_COLUMNS), auroc, severity, micro_f1])
    has_multi_label = any(wording.is_multi_label(run["report"]) for run in runs)
    header = [*RUN_COLUMNS, "AUROC", "severity", "micro F1" if has_multi_label else "accuracy"]
    title = f"Runs, under the rule {join_default_rules(runs)}"
    return Table(title=title, header=header, rows=rows, text_columns=len(RUN_COLUMNS))


def build_seed_table(runs: Sequence[GridJson]) -> Table:
    """Tabulates the mean ± SD of each set of runs that differ only in their seed."""
    replicates, rows = collections.defaultdict(list), []
    for run in runs:
        # A grid stores no data directory, so the fingerprint identifies the dataset.
        experiment = run["config"] | {"seed": 0}, run["report"].get("data", {}).get("fingerprint")
        replicates[json.dumps(experiment, sort_keys=True)].append(run)

    def format_spread(values: Sequence[Any]) -> str:
        if None in values:
            return "n/a"
        return f"{statistics.mean(values):.3f} ± {statistics.stdev(values):.3f}"

    for group in replicates.values():
        seeds = {run["config"].get("seed") for run in group}
        if len(seeds) == len(group) > 1 and are_comparable(group) and not get_fold(group[0]):
            auroc = format_spread([run["report"]["auroc"]["macro"] for run in group])
            names = (str(group[0][key]) for key in RUN_COLUMNS)
            severity = format_spread(list(map(get_severity, group)))
            rows.append([*names, str(len(group)), auroc, severity])
    title = "Runs that differ only in seed: mean ± SD"
    header = ["first run", *RUN_COLUMNS[1:], "seeds", "AUROC", "severity"]
    return Table(title=title, header=header, rows=rows, text_columns=len(RUN_COLUMNS))


def build_per_rule_tables(runs: Sequence[GridJson]) -> list[Table]:
    """Returns one table per metric. The SoE table is Srivastava & Mishra's Tables 1 and 2."""
    titles = {"severity": "Severity", "soe": "Severity of Error (SoE ± SD)", "micro_f1": "Micro F1"}
    if all(wording.is_binary(run["report"]) for run in runs):
        del titles["soe"]
    rules = list(dict.fromkeys(rule for run in runs for rule in run["report"]["rules"]))

    def format_row(run: GridJson, key: str) -> list[str]:
        metrics = map(run["report"]["rules"].get, rules)
        values = (summary.format_metric(item, key) if item else "" for item in metrics)
        return [run["name"], *values]

    tables = []
    for key, title in titles.items():
        rows = [format_row(run, key) for run in runs]
        tables.append(Table(title=f"{title} by decision rule", header=["name", *rules], rows=rows))
    return tables


def build_uncertainty_table(runs: Sequence[GridJson]) -> Table:
    rankings, rows = ("expected_severity", "entropy"), []
    for run in (run for run in runs if "referral" in run["report"]):
        report, calibration = run["report"], run["report"]["calibration"]
        values = [format_number(calibration[key], digits=4) for key in summary.CALIBRATION_TITLES]
        epistemic = report.get("uncertainty", {}).get("epistemic")
        values.append(page_tables.format_significant(epistemic))
        referrals = (report["referral"][ranking][DEFAULT_REFERRAL_KEY] for ranking in rankings)
        values += [format_rate(referral["severity_removed"]) for referral in referrals]
        rows.append([run["name"], *values])
    header = ["name", *summary.CALIBRATION_TITLES.values(), "epistemic"]
    header += [f"removed by {wording.RANKING_NAMES[ranking]}" for ranking in rankings]
    title = "Calibration, and selective prediction: severity removed by referring 20%"
    return Table(title=title, header=header, rows=rows)


def build_detection_table(runs: Sequence[GridJson]) -> Table:
    """Tabulates the AUROC of the score behind each run's OOD flag, which is its first."""
    detections: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    score_names, rows = dict[str, str](), []
    for run in runs:
        for condition, result in run["report"].get("unfamiliar", {}).items():
            if "detection" in result:
                score, detections[run["name"]][condition] = next(iter(result["detection"].items()))
                score_names.setdefault(run["name"], score.replace("_", " "))
    conditions = list(dict.fromkeys(key for results in detections.values() for key in results))
    for name, results in detections.items():
        aurocs = (page_tables.format_detection(results.get(key)) for key in conditions)
        rows.append([name, score_names[name], *aurocs])
    header = ["name", "OOD score", *map(wording.format_condition, conditions)]
    return Table(title="OOD detection AUROC", header=header, rows=rows, text_columns=2)


def write_grid_tables(path: str | os.PathLike[str], grid: GridJson) -> None:
    """Writes every table as Markdown or LaTeX, or one row per run as CSV, by the path's suffix."""
    runs = grid["rows"]
    if formatting.validate_table_suffix(path) == ".csv":
        import pandas as pd  # Deferred, since it would make rendering a page a third slower.

        from sevjax.tables.io import write_table

        notices = [] if are_comparable(runs) else [NOT_COMPARABLE_NOTICE]
        write_table(path, pd.DataFrame(_flatten_run(run, notices) for run in runs))
        return
    tables = [*build_fold_tables(grid), build_run_table(runs), build_seed_table(runs)]
    tables += [*build_per_rule_tables(runs), build_uncertainty_table(runs)]
    formatting.write_text_tables(path, list_notices(runs), [*tables, build_detection_table(runs)])


def _flatten_run(run: GridJson, grid_notices: list[str]) -> dict[str, Any]:
    report, row = run["report"], {key: run[key] for key in RUN_COLUMNS}

    def add_estimate(name: str, *keys: str) -> None:
        row[name] = formatting.get_nested(report, *keys)
        if interval := formatting.get_interval(report, *keys):
            row[f"{name}_low"], row[f"{name}_high"] = interval

    row |= {"seed": run["config"].get("seed"), "examples": report["examples"]}
    if fold := get_fold(run):
        row["fold"] = fold
    for name in "auroc", "auprc":
        add_estimate(name, name, "macro")
    for rule, metrics in report["rules"].items():
        add_estimate(f"{rule}_severity", "rules", rule, "severity")
        exported_keys = "soe", "soe_std", "micro_f1", "macro_f1", "recall", "accuracy", "kappa"
        row |= {f"{rule}_{key}": metrics[key] for key in exported_keys if key in metrics}
    for name in report.get("calibration", {}):
        add_estimate(name, "calibration", name)
    row |= report.get("uncertainty", {})
    for ranking in report.get("referral", {}):
        keys = "referral", ranking, DEFAULT_REFERRAL_KEY, "severity_removed"
        add_estimate(f"removed_by_{ranking}", *keys)
    for condition, result in report.get("unfamiliar", {}).items():
        for score, detection in result.get("detection", {}).items():
            row[f"detects_{condition}_by_{score}"] = detection["auroc"]
    return row | {"notice": " ".join(list_notices([run]) + grid_notices)}
