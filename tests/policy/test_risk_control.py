import json

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import sevjax
from sevjax.cli import main
from sevjax.core.bounds import compute_max_certified_loss
from sevjax.policy.guarantees import RiskBound
from sevjax.policy.risk_control import MISS_COST_GRID, fit_guarantees
from sevjax.policy.rules import Costs

LABELS = ["Mass", "Nodule", "Effusion", "Pneumothorax"]
TREE = sevjax.load_hierarchy("chestxray14", LABELS)


def simulate_cohort(seed, patient_count, images_per_patient=1, shift=0.0):
    """Returns probabilities, truth and patient codes. A patient's images are near-duplicates."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(-1.5, 1.5, (patient_count, 4))
    truth = (rng.random(logits.shape) < expit(logits)).astype(np.int8)
    patient_codes = np.repeat(np.arange(patient_count), images_per_patient)
    p = expit(logits[patient_codes] + shift + rng.normal(0, 0.05, (len(patient_codes), 4)))
    return p, truth[patient_codes], patient_codes


def compute_missed_fractions(predicted_mask, truth):
    """Computes the loss by hand for `TREE`, which has unit edges and two pairs of siblings."""
    predicted, true = (
        np.hstack([mask, mask.reshape(-1, 2, 2).any(axis=2)])
        for mask in (predicted_mask, truth == 1)
    )
    has_finding = true.any(axis=1)
    return (true & ~predicted).sum(axis=1)[has_finding] / true.sum(axis=1)[has_finding]


@pytest.mark.parametrize(
    "bound",
    [RiskBound("missed_share", 0.2), RiskBound("recall", 0.2, "Mass"), RiskBound("rule_out", 0.2)],
)
def test_bound_holds_by_patient_but_not_by_image_for_correlated_images(bound):
    base_policy = sevjax.Policy(TREE, True, Costs(0.2))
    p, truth, _ = simulate_cohort(0, 4000)
    population = base_policy.compute_raw_marginals(p)

    def compute_true_risk(policy):
        decisions = policy.decide(population)[0]
        if bound.kind == "missed_share":
            return compute_missed_fractions(decisions.predicted_mask, truth).mean()
        if bound.kind == "recall":
            return 1 - decisions.predicted_mask[truth[:, 0] == 1, 0].mean()
        return policy.compute_rule_out_mask(population, decisions)[truth.any(axis=1)].mean()

    failures, trials = np.zeros(2), 60
    for seed in range(1, trials + 1):
        p, sample_truth, patient_codes = simulate_cohort(seed, 100, images_per_patient=40)
        for index, units in enumerate((patient_codes, np.arange(len(patient_codes)))):
            policy = fit_guarantees(
                base_policy,
                [bound],
                0.95,
                base_policy.compute_raw_marginals(p),
                sample_truth,
                units,
            )
            failures[index] += compute_true_risk(policy) > bound.max_risk
    by_patient, by_image = failures / trials
    assert by_patient <= 0.05 and by_image >= 0.15


def test_fitted_miss_cost_matches_exhaustive_grid_search():
    p, truth, _ = simulate_cohort(1, 300)
    policy = sevjax.calibrate(p, truth, TREE, max_missed=0.1)
    q, miss_cost = policy.compute_raw_marginals(p), policy.guarantees[0].operating_point
    masks = np.asarray(jax.jit(jax.vmap(lambda r: sevjax.crm(q, TREE, r)))(MISS_COST_GRID))
    totals = np.array([compute_missed_fractions(mask, truth).sum() for mask in masks])
    fails = totals > compute_max_certified_loss(truth.any(axis=1).sum(), 0.1, 0.05)
    assert miss_cost == MISS_COST_GRID[np.flatnonzero(fails).max() + 1]
    assert policy.recalibration.method == "none"


@pytest.mark.parametrize("rule", ["crm", "hedged"])
def test_single_label_bound_yields_prediction_sets(rule):
    rng = np.random.default_rng(0)
    p = rng.dirichlet(np.full(4, 0.5), 4000)
    truth = rng.multinomial(1, p)
    policy = sevjax.calibrate(p[:2000], truth[:2000], TREE, max_missed=0.05, rule=rule)
    report = sevjax.score(p[2000:], truth[2000:], policy=policy)
    decisions = sevjax.apply_policy(policy, p[2000:])["decision"].str.split("|")
    groups = ["Lung Lesion"] * 2 + ["Pleura"] * 2
    losses = [
        0
        if LABELS[index] in names
        else 0.5
        if {groups[index], LABELS[index ^ 1]} & set(names)
        else 1
        for index, names in zip(truth[2000:].argmax(axis=1), decisions, strict=True)
    ]
    assert report["promise"]["bounds"][0]["observed"] == pytest.approx(np.mean(losses))
    assert 0.025 < np.mean(losses) < 0.05 and decisions.map(len).max() > 1
    assert "It held here" in sevjax.format_summary(report)


def test_too_few_patients_error_states_required_count():
    p, truth, patient_codes = simulate_cohort(0, 20, images_per_patient=30)
    count = len(set(patient_codes[truth.any(axis=1)]))
    with pytest.raises(
        sevjax.InputError, match=f"at least 29 .* about {-(-29 * 20 // count)} in total"
    ):
        sevjax.calibrate(p, truth, TREE, max_missed=0.1, patients=patient_codes)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, (name, shift) in enumerate({"cal": 0, "new": 0, "shifted": -1.5}.items()):
        p, truth, patient_codes = simulate_cohort(seed, 800, images_per_patient=2, shift=shift)
        ids = pd.Index([f"{name}{row}" for row in range(len(p))], name="id")
        pd.DataFrame(p, ids, LABELS).to_csv(f"{name}.csv")
        patients = [f"{name}{code}" for code in patient_codes]
        pd.DataFrame(truth, ids, LABELS).assign(patient=patients).to_csv(f"{name}_truth.csv")


def test_calibrate_decide_and_score_commands_agree(files, capsys, tmp_path):
    def run_command(line, status=0):
        assert main(line.split()) == status
        return " ".join("".join(capsys.readouterr()).split())

    tables = "--predictions cal.csv --truth cal_truth.csv"
    bounds = "--max-missed 0.2 --min-recall pneumothorax=0.9 --rule-out 0.95"
    output = run_command(f"calibrate {tables} --hierarchy chestxray14 {bounds} --out policy.json")
    assert (
        "With 95% confidence" in output and "false alarms" in output and "patients like" in output
    )

    run_command("decide --policy policy.json --predictions new.csv --out decisions.csv")
    decisions, truth = (
        pd.read_csv("decisions.csv", keep_default_na=False),
        pd.read_csv("new_truth.csv"),
    )
    assert list(decisions) == ["id", "decision", "expected_severity", "refer", "dismiss"]
    predicted = np.array(
        [[label in names.split("|") for label in LABELS] for names in decisions["decision"]]
    )
    true = truth[LABELS].to_numpy()
    expected = [
        compute_missed_fractions(predicted, true).mean(),
        1 - predicted[true[:, 3] == 1, 3].mean(),
        decisions["dismiss"][true.any(axis=1)].mean(),
    ]
    check = "score --policy policy.json --predictions {0}.csv --truth {0}_truth.csv"
    assert run_command(check.format("new") + " --json r.json --html r.html").count("It held") == 3
    report = json.loads((tmp_path / "r.json").read_text())
    assert [bound["observed"] for bound in report["promise"]["bounds"]] == pytest.approx(expected)
    assert report["rules"]["policy"]["labels_per_example"] == pytest.approx(predicted.sum(1).mean())
    assert "Guarantees and their cost" in (tmp_path / "r.html").read_text()
    assert "did NOT hold" in run_command(check.format("shifted"))
    assert "no check" in run_command(check.format("cal"))

    new = pd.read_csv("new.csv")
    new[list(new)[::-1]].to_csv("reversed.csv", index=False)
    reordered = sevjax.apply_policy("policy.json", "reversed.csv")
    assert reordered["decision"].tolist() == decisions["decision"].tolist()
    new.drop(columns="Mass").to_csv("fewer.csv", index=False)
    new.assign(Hernia=0.3).to_csv("more.csv", index=False)
    for line, message in {
        "decide --policy policy.json --predictions fewer.csv --out a.csv": "'Mass'",
        "decide --policy policy.json --predictions more.csv --out a.csv": "'hernia'",
        "decide --policy r.json --predictions new.csv --out a.csv": "no policy",
        check.format("new") + " --hierarchy flat": "another tree",
        check.format("new") + " --miss-cost 5": "`miss_cost` are mutually exclusive",
        f"calibrate {tables} --max-missed 10 --out p.json": "below 1",
        f"calibrate {tables} --min-recall Mas=0.9 --out p.json": "Did you mean 'Mass'",
    }.items():
        assert message in run_command(line, status=1)


def test_bound_rejects_patients_shared_with_recalibration(files):
    tables, other = ("cal.csv", "cal_truth.csv", TREE), ("shifted.csv", "shifted_truth.csv")
    assert sevjax.calibrate(*other, TREE).recalibration.method != "none"
    assert (
        sevjax.calibrate(*tables, max_missed=0.2, validation=other).recalibration.method != "none"
    )
    pd.read_csv(other[1]).assign(patient="cal3").to_csv(other[1], index=False)
    with pytest.raises(sevjax.InputError, match="invalidate"):
        sevjax.calibrate(*tables, max_missed=0.2, validation=other)
