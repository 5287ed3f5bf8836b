"""Builds the self-contained HTML page of a report or of a grid of runs."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

from sevjax.files.storage import write_text
from sevjax.metrics.comparability import are_comparable
from sevjax.reporting import clinical_tables, external, grid_tables, page_tables, summary, wording
from sevjax.reporting.formatting import format_number, get_rule_metrics
from sevjax.reporting.grid_tables import GridJson, get_severity, get_severity_interval
from sevjax.reporting.layout import Page, Section, build_section
from sevjax.reporting.overview import build_overview
from sevjax.reporting.plots import canvas, curves, labels, runs
from sevjax.reporting.redaction import redact_report
from sevjax.reporting.wording import Statement
from sevjax.schemas.report import HARD_LABEL_RULE, GuaranteeCheck, Report

_MAX_GUARANTEE_PLOTS = 8
_MAX_EXPANDED_SHARED_LABELS = 3

_FOLDS_TEXT = (
    "Patients were partitioned into folds, and each fold was tested by a model trained without it. "
    "The standard deviation shows how much single runs differ. Pooled metrics count every example "
    "once, with the prediction of its fold's model, and are averaged over seeds. Their 95% "
    "intervals come from a bootstrap over patients, and exclude training variance. A pooled AUROC "
    "falls below the mean over folds if the folds' models are calibrated differently."
)
_GRID_FOOTNOTE = (
    "Brackets show 95% confidence intervals from a bootstrap of the test set; they exclude "
    "training variance. Selecting a run by its test metrics inflates them, so select by validation "
    "metrics. Each run's own page has its hierarchy, ROC curves and learning curves."
)


def build_page(content: Mapping[str, Any], show_ids: bool = False) -> Page:
    """Returns the page of a report or a grid. Ids and paths are redacted unless `show_ids`."""
    with canvas.use_style():
        if "rows" in content:
            return _build_grid_page(content)
        report = cast(Report, content)
        return _build_report_page(report if show_ids else redact_report(report))


def write_html(path: str | os.PathLike[str], content: Mapping[str, Any]) -> None:
    """Writes the page of a report or a grid to `path`, with ids and paths redacted."""
    write_text(path, build_page(content).render_html())


def _build_report_page(report: Report) -> Page:
    task = "binary" if wording.is_binary(report) else f"{len(report['labels']):,} labels"
    subtitle = f"{report['examples']:,} {wording.get_units(report)}, {task}"
    if "model" in report:
        model = report["model"] + (" (Bayesian)" if "uncertainty" in report else "")
        subtitle = f"{model}, tested on {subtitle} from {report['data']['name']}"
    # One plot is always expanded: the ROC curves, or the error counts if there are none.
    roc = labels.plot_roc_curves(report)
    sections = [
        *([_build_guarantee_section(report["promise"])] if "promise" in report else []),
        build_section("Discrimination" if roc else "Errors", "", [roc or labels.plot_tree(report)]),
        _build_diagnostic_section(report),
        _build_subgroup_section(report),
    ]
    details = [_build_cohort_section(report), _build_error_section(report, include_tree=bool(roc))]
    details += [*_build_probability_sections(report), *_build_run_sections(report)]
    notice = report.get("data", {}).get("notice")
    page = Page(
        title="Model evaluation report",
        subtitle=subtitle,
        notices=[notice] if notice else [],
        tiles=wording.build_tiles(report),
        overview=build_overview(report),
        sections=sections + [section._replace(is_collapsed=True) for section in details],
        footnotes=summary.list_footnotes(report),
    )
    return _prepend_external_validation(page, report) if "external" in report else page


def _prepend_external_validation(page: Page, report: Report) -> Page:
    overall, per_label, mapping = external.build_external_tables(report)
    expanded, collapsed = [overall._replace(title="")], [mapping]
    is_short = len(report["external"]["external"]["positives"]) <= _MAX_EXPANDED_SHARED_LABELS
    (expanded if is_short else collapsed).append(per_label)
    text = (
        f"Internal is the run's own test set ({report['external']['internal_data']}), scored on "
        "the same labels. Nothing was fitted to the external data. Metrics also vary with the case "
        "mix: a finding is easier to separate from normal examples than from other findings."
    )
    return page._replace(
        title="External validation report",
        # Precision is omitted: it would count labels that are known only for normal examples.
        tiles=[*external.build_external_tiles(report), *page.tiles[:1], *page.tiles[1:][-1:]],
        overview=[*external.build_external_overview(report), *page.overview],
        sections=[build_section(overall.title, text, expanded, collapsed), *page.sections],
    )


def _explain_severity(report: Report) -> str:
    if report["costs"] == "matrix":
        return "Severity is the mean cost of the decisions under the given cost matrix."
    text = f"Severity is the mean cost of the errors per {wording.get_unit(report)}."
    if not wording.is_binary(report):
        if report.get("height") == 1:
            text += " No hierarchy was given, so every confusion costs the same."
        else:
            text += " Predicting a close relative of the true label costs less than a distant one."
    if wording.is_multi_label(report):
        text += f" A miss counts as {report['miss_cost']:g} false alarms."
    if wording.get_headline_keys(report, "severity")[0] == "findings":
        text += " The overview counts findings only, while the totals here count every label."
    return text


def _build_guarantee_section(guarantees: GuaranteeCheck) -> Section:
    bounds = guarantees["bounds"][:_MAX_GUARANTEE_PLOTS]
    plots = [curves.plot_guarantee_cost(bound, number) for number, bound in enumerate(bounds, 1)]
    text = f"{wording.describe_cost(guarantees)} {wording.GUARANTEE_SCOPE}"
    return build_section("Guarantees and their cost", text, plots)


def _build_diagnostic_section(report: Report) -> Section:
    text = (
        "Sensitivity is the fraction of positives that are detected, and specificity the fraction "
        "of negatives that are cleared. The positive and negative predictive values (PPV, NPV) are "
        "the fractions of positive and negative decisions that are correct."
    )
    if report["default_rule"] != HARD_LABEL_RULE:
        text += (
            " Calibrated probabilities have slope 1 and intercept 0: a lower slope means that they "
            "are too extreme, and a lower intercept too high."
        )
    table = clinical_tables.build_diagnostic_table(report, summary.MAX_LABELS)
    expanded, collapsed = [table._replace(title="")], []
    if len(report["labels"]) > summary.MAX_LABELS:
        expanded, collapsed = [table], [clinical_tables.build_diagnostic_table(report)]
    is_small = len(report["labels"]) <= summary.MAX_CLASSES
    (expanded if is_small else collapsed).append(clinical_tables.build_confusion_matrix(report))
    return build_section("Diagnostic accuracy", text, expanded, collapsed)


def _build_subgroup_section(report: Report) -> Section:
    """Returns the subgroup analysis, which is expanded only if the user passed `group_by`."""
    columns = list(report.get("groups", ()))
    overall, *per_column = clinical_tables.build_subgroup_tables(report, columns)
    return build_section(
        f"Subgroup analysis by {wording.join_names(columns or ['group'])}",
        "Subgroups differ in prevalence, and severity rises with it, so compare sensitivity. The "
        "interval of a disparity accounts for selecting the largest among all pairs of subgroups, "
        "and “significant (adjusted)” also for the number of disparities tested.",
        [overall],
        per_column,
    )._replace(is_collapsed=not report.get("group_by"))


def _build_cohort_section(report: Report) -> Section:
    cohort = clinical_tables.build_cohort_table(report, include_prevalence=False)
    blocks = labels.plot_label_counts(report), cohort, clinical_tables.build_exclusion_table(report)
    prevalence = clinical_tables.build_prevalence_table(report)
    settings = page_tables.build_settings_table(report)
    return build_section("Cohort", "", blocks, [prevalence, settings])


def _build_error_section(report: Report, include_tree: bool) -> Section:
    text, label_errors = _explain_severity(report), page_tables.build_label_error_table(report)
    confusions = summary.build_confusion_table(report)
    worst_cases = summary.build_worst_case_table(report)
    if wording.is_binary(report):
        return build_section("Error analysis", text, [label_errors, confusions], [worst_cases])
    has_probabilities = report["default_rule"] != HARD_LABEL_RULE
    blocks = (
        labels.plot_tree(report) if include_tree else None,
        labels.plot_severity_by_label(report),
        labels.plot_auroc_against_severity(report) if has_probabilities else None,
        confusions,
    )
    collapsed = label_errors, page_tables.build_node_error_table(report), worst_cases
    return build_section("Error analysis", text, blocks, collapsed)


def _build_probability_sections(report: Report) -> list[Section]:
    rules = page_tables.build_rule_table(report)
    if report["default_rule"] == HARD_LABEL_RULE:
        return [build_section("Decision rules", "", [rules])]
    calibration = curves.plot_calibration(report), page_tables.build_calibration_table(report)
    referral = page_tables.build_referral_table(report)
    return [
        build_section("Calibration", "", calibration),
        build_section(
            "Selective prediction",
            "Expected severity is the model's own estimate of its decision's cost. It rises with "
            "disease, so the table also counts the findings referred and the residual misses.",
            [curves.plot_referral(report)],
            [referral, page_tables.build_ranking_difference_table(report)],
        ),
        build_section(
            "Decision curve analysis",
            "A threshold probability of 10% accepts nine false positives for one true positive. "
            "Net benefit is the true positives minus the false positives, weighted by those odds.",
            [curves.plot_decision_curves(report)],
            [clinical_tables.build_net_benefit_table(report)],
        ),
        build_section(
            "Decision rules",
            "A decision rule maps the model's probabilities to predicted labels. The rest of this "
            f"page uses the rule “{wording.RULE_NAMES[report['default_rule']]}”.",
            [curves.plot_severity_by_rule(report), curves.plot_miss_cost(report)],
            [rules, summary.build_rule_difference_table(report, wording.RULE_NAMES)],
        ),
    ]


def _build_run_sections(report: Report) -> list[Section]:
    training = *curves.plot_learning_curves(report), page_tables.build_inference_table(report)
    return [
        build_section(
            "Out-of-distribution (OOD) detection",
            "The test set was scored again under several corruptions. Each OOD score's AUROC "
            "measures how well it separates such inputs from clean ones: 1 is perfect, and 0.5 is "
            "chance. The first score sets this run's OOD flag, the output column “unfamiliar”.",
            [page_tables.build_ood_table(report), page_tables.build_corruption_table(report)],
        ),
        build_section(
            "Localization",
            "The hit rate is how often the peak of the class activation map lies in the finding's "
            "bounding box (the pointing game). The baseline always points at the image center.",
            [page_tables.build_localization_table(report)],
        ),
        build_section("Training", "", training, [page_tables.build_environment_table(report)]),
    ]


def _build_grid_page(grid: GridJson) -> Page:
    rows = grid["rows"]
    best = min(rows, key=get_severity)
    report, is_comparable = best["report"], are_comparable(rows)
    subtitle = f"{len(rows):,} run{'s' * (len(rows) > 1)}"
    overview, error_plots = [], []
    if is_comparable:
        subtitle += f", tested on {report['examples']:,} examples, {len(report['labels']):,} labels"
        overview = [*_compare_runs(rows, best), *_compare_rules(rows)]
        error_plots = [runs.plot_label_severity_by_run(rows), labels.plot_label_counts(report)]
    if failed := grid.get("failed"):
        names = wording.join_names(failed)
        overview.append(Statement("Some runs failed and are left out:", f"{names}."))
    plots = runs.plot_run_auroc_against_severity(rows), runs.plot_severity_by_run(rows)
    uncertainty = grid_tables.build_uncertainty_table(rows), grid_tables.build_detection_table(rows)
    sections = [
        build_section(
            "Discrimination and severity",
            _explain_severity(report) if is_comparable else "",
            [*plots, grid_tables.build_run_table(rows), grid_tables.build_seed_table(rows)],
            grid_tables.build_per_rule_tables(rows),
        ),
        build_section("Error analysis", "", error_plots),
        build_section(
            "Calibration, selective prediction and OOD detection",
            "Lower is better for NLL, the Brier score and the expected calibration error (ECE), "
            "and higher for the severity removed and for out-of-distribution (OOD) AUROC.",
            [runs.plot_referral_by_run(rows), *uncertainty],
        ),
    ]
    page = Page(
        title="Model comparison report",
        subtitle=subtitle,
        notices=grid_tables.list_notices(rows),
        tiles=wording.build_tiles(report) if is_comparable else [],
        overview=overview,
        sections=sections,
        footnotes=[_GRID_FOOTNOTE],
    )
    return _prepend_cross_validation(page, grid)


def _prepend_cross_validation(page: Page, grid: GridJson) -> Page:
    """Returns `page` with the grid's cross-validated metrics first, if it has any."""
    if not (experiments := grid.get("cross_validation")):
        return page
    spread, pooled, per_label = grid_tables.build_fold_tables(grid)
    section = build_section("Cross-validation", _FOLDS_TEXT, [pooled, spread], [per_label])
    page = page._replace(sections=[section, *page.sections])
    if not grid_tables.are_folds_comparable(grid["rows"]):
        return page
    best = min(experiments, key=lambda entry: get_rule_metrics(entry["pooled"])["severity"])
    report, name = best["pooled"], best["name"]
    severity = format_number(get_rule_metrics(report)["severity"], get_severity_interval(report))
    headline = f"{name} was tested on each of {report['intervals']['units']:,} patients"
    detail = f"Pooled over the folds, its severity is {severity} per example."
    if len(experiments) > 1:
        headline = f"{name} has the least severity of {len(experiments)} experiments"
        detail += " Where the intervals in the first table overlap, its lead may be chance."
    return page._replace(
        subtitle=f"{page.subtitle} in {best['folds']} folds of {report['examples']:,} examples",
        tiles=wording.build_tiles(report),
        overview=[Statement(f"{headline}; the numbers above are its own.", detail), *page.overview],
    )


def _compare_runs(rows: Sequence[GridJson], best: GridJson) -> Iterator[Statement]:
    worst, name = max(rows, key=get_severity), best["name"]
    if not (others := [row for row in rows if row is not best]):
        return
    yield Statement(
        f"{name} makes the least severe mistakes; the numbers above are its own.",
        f"Its severity is {get_severity(best):.3f} per example, against {get_severity(worst):.3f} "
        f"for the last, {worst['name']}.",
    )
    intervals = {row["name"]: ci for row in rows if (ci := get_severity_interval(row["report"]))}
    if len(intervals) == len(rows):
        overlap_count = sum(intervals[row["name"]][0] <= intervals[name][1] for row in others)
        yield Statement(
            "Its lead may be chance." if overlap_count else "Its lead is clear on this test set.",
            f"Its interval overlaps those of {overlap_count} of the {len(others)} other runs."
            + " A paired test, by sevjax compare, can separate closer runs." * bool(overlap_count),
        )
    aurocs = {row["name"]: row["report"]["auroc"]["macro"] for row in rows}
    if None in aurocs.values():
        return
    if (top_name := max(aurocs, key=aurocs.__getitem__)) == name:
        yield Statement("AUROC agrees.", f"The same run has the highest, {aurocs[name]:.3f}.")
    else:
        detail = f"{top_name} has the highest, {aurocs[top_name]:.3f} against {aurocs[name]:.3f}."
        yield Statement("AUROC would choose another run.", detail)


def _compare_rules(rows: Sequence[GridJson]) -> Iterator[Statement]:
    """Compares with baseline rules. Only the gain over `flat_threshold` is due to the hierarchy."""
    baselines = {
        rule: [row["report"]["rules"][rule]["severity"] for row in rows]
        for rule in ("threshold", "argmax", "flat_threshold")
        if all(rule in row["report"]["rules"] for row in rows)
    }
    severities, changes = list(map(get_severity, rows)), []
    for rule, baseline in baselines.items():
        if sum(baseline):
            change = sum(severities) / sum(baseline) - 1
            relation = f"{abs(change):.1%} {'more' if change > 0 else 'less'} than"
            changes.append(f"{relation} {rule} ({wording.RULE_DESCRIPTIONS[rule]})")
    if changes:
        per_run = zip(severities, *baselines.values(), strict=True)
        wins = sum(severity < min(others) for severity, *others in per_run)
        default_rules = grid_tables.join_default_rules(rows)
        yield Statement(
            f"Deciding by expected severity beats the plain rules in {wins} of {len(rows)} runs.",
            f"Over all runs, {default_rules} costs {wording.join_names(changes)}.",
        )
