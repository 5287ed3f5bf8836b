"""Tables and statements that compare an external dataset with the run's internal test set."""

from sevjax.reporting import wording
from sevjax.reporting.formatting import Table, format_number, format_rate, get_estimate, get_nested
from sevjax.reporting.wording import Statement, Tile, describe_shift
from sevjax.schemas.report import CohortSummary, ExternalValidation, Rate, Report

_RATE_TITLES = {
    "normal_given_a_finding": "false positive rate (normal examples)",
    "ill_given_none": "false negative rate (any finding)",
    "refer": "referral rate",
    "dismiss": "rule-out rate",
    "unfamiliar": "OOD flag rate",
}


def build_external_tables(report: Report, max_labels: int | None = None) -> list[Table]:
    """Returns the overall table, that of the most frequent shared labels, and the label mapping."""
    validation, header = report["external"], ["external label", "model label"]
    cohorts = {"internal": validation["internal"], "external": validation["external"]}
    available = {name: cohort for name, cohort in cohorts.items() if cohort}
    rows = list(validation["label_map"].items())
    mapping = Table(title="Label mapping", header=header, rows=rows, text_columns=2)
    return [_build_overall_table(available), _build_shared_table(available, max_labels), mapping]


def _build_overall_table(cohorts: dict[str, CohortSummary]) -> Table:
    columns = cohorts.values()
    sizes = (f"{cohort['examples']:,} {wording.get_units(cohort)}" for cohort in columns)
    rows = [["sample size", *sizes]]
    for key, title in ("auroc", "macro AUROC"), ("severity", "severity"):
        rows.append([title, *(format_number(*get_estimate(cohort, key)) for cohort in columns)])
    for key, title in _RATE_TITLES.items():
        if get_nested(cohorts["external"], "rates", key, "of"):
            rates = [cohort["rates"].get(key) for cohort in columns]
            rows.append([title, *map(_format_counted_rate, rates)])
            if key == "normal_given_a_finding":
                counts = (f"{rate['count']:,} of {rate['of']:,}" for rate in rates if rate)
                rows.append(["false positives (normal examples)", *counts])
    return Table(title="Internal and external validation", header=["", *cohorts], rows=rows)


def _format_counted_rate(rate: Rate | None) -> str:
    return format_rate(rate["share"], rate["interval"]) if rate and rate["of"] else "n/a"


def _build_shared_table(cohorts: dict[str, CohortSummary], max_labels: int | None) -> Table:
    positives, rows = cohorts["external"]["positives"], []
    labels = sorted(positives, key=lambda label: -positives[label])[:max_labels]
    for label in labels:
        counts = (f"{cohort['positives'][label]:,}" for cohort in cohorts.values())
        rows.append([f"{label}: positives", *counts])
        for title in "AUROC", "sensitivity", "specificity", "PPV":
            formatter = format_number if title == "AUROC" else format_rate
            keys = "clinical", label, title.lower()
            values = (formatter(*get_estimate(cohort, *keys)) for cohort in cohorts.values())
            rows.append([title, *values])
    title = "Performance by shared label"
    if len(labels) < len(positives):
        title = f"Performance on the {max_labels} most frequent labels"
    return Table(title=title, header=["", *cohorts], rows=rows)


def build_external_tiles(report: Report) -> list[Tile]:
    """Returns tiles for the rates that metrics on the shared labels alone would not show."""
    captions = {
        "normal_given_a_finding": f"of normal {wording.get_units(report)} are given a finding",
        "unfamiliar": "are flagged as out-of-distribution",
    }
    rates = report["external"]["external"]["rates"]
    return [
        wording.build_tile(rate["share"], rate["interval"], ".1%", caption)
        for key, caption in captions.items()
        if (rate := rates.get(key)) and rate["share"] is not None
    ]


def build_external_overview(report: Report) -> list[Statement]:
    validation = report["external"]
    statements = (
        _compare_false_positives(validation, wording.get_units(report)),
        _compare_auroc(validation),
        _compare_flag_rates(validation),
        Statement(*describe_shift(validation["shift"], validation["unfamiliar_signal"])),
    )
    return list(filter(None, statements))


def _compare_auroc(validation: ExternalValidation) -> Statement | None:
    external, external_interval = get_estimate(validation["external"], "auroc")
    internal = get_nested(validation, "internal", "auroc")
    if external is None or internal is None:
        return None
    intervals = external_interval, get_nested(validation, "internal", "intervals", "auroc")
    are_disjoint = all(intervals) and min(intervals)[1] < max(intervals)[0]
    return Statement(
        f"On the shared labels, its AUROC is {external:.2f} here and {internal:.2f} on its own "
        "test set.",
        "The two intervals do not overlap." if are_disjoint else "",
    )


def _compare_false_positives(validation: ExternalValidation, units: str) -> Statement | None:
    rate = validation["external"]["rates"]["normal_given_a_finding"]
    if not rate["of"]:
        return None
    internal = get_nested(validation, "internal", "rates", "normal_given_a_finding", "share")
    detail = "" if internal is None else f" On its own test set it gave one to {internal:.0%}."
    return Statement(
        f"It gave a finding to {rate['count']:,} of {rate['of']:,} normal {units}.",
        f"That counts every finding that it can predict.{detail}",
    )


def _compare_flag_rates(validation: ExternalValidation) -> Statement | None:
    templates = {"refer": "referred {:.0%} to a person", "unfamiliar": "flagged {:.0%} as OOD"}

    def describe_rates(cohort: str) -> str:
        rates = get_nested(validation, cohort, "rates") or {}
        keys = [key for key in templates if key in rates]
        return " and ".join(templates[key].format(rates[key]["share"]) for key in keys)

    external, internal = describe_rates("external"), describe_rates("internal")
    detail = f"On its own test set it {internal}." if internal else ""
    if "OOD" in external and "OOD" not in internal:
        detail += f" Its threshold flags {validation['unfamiliar_share']:.0%} of validation data."
    return Statement(f"It {external}.", detail.strip()) if external else None
