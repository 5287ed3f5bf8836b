"""Checks `sevjax.laplace` against brute force in float64."""

import json

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from scipy import integrate, optimize, special, stats
from sklearn.linear_model import LogisticRegression

import sevjax
from sevjax import InputError
from sevjax.bayes import laplace
from sevjax.bayes.curvature import BIAS_PRIOR_SIGMA, RegressionData

LABELS = ["Edema", "Pneumonia", "Fracture"]
TASKS = ["multi-label", "single-label"]


def generate_data(task, row_count=300, feature_count=4, seed=0):
    """Returns correlated, uncentered features, and truth of which 10% is unknown."""
    model_rng, rng = np.random.default_rng(1), np.random.default_rng(seed)
    latents = rng.normal(size=(row_count, feature_count))
    mixing = model_rng.normal(size=(feature_count, feature_count)) / feature_count**0.5
    x = latents @ (np.eye(feature_count) + mixing) + 3
    kernel = model_rng.normal(size=(feature_count, 3))
    logits = latents @ kernel * 1.5 / feature_count**0.5 - [0, 1, 2]
    if task == "multi-label":
        y = rng.random(logits.shape) < special.expit(logits)
        return x, np.where(rng.random(y.shape) < 0.1, -1, y)
    y = rng.multinomial(1, special.softmax(logits, 1))
    return x, np.where(rng.random((row_count, 1)) < 0.1, -1, y)


class BruteForce:
    """Newton's method on the full Hessian, built one example at a time."""

    def __init__(self, x, y, task, sigma, head=None):
        self.center, softmax = x.mean(0), task == "single-label"
        inputs = self.build_inputs(x)
        prior = np.repeat([sigma**-2.0] * x.shape[1] + [BIAS_PRIOR_SIGMA**-2], 3)
        w = np.zeros((inputs.shape[1], 3))
        if head is not None:
            w = np.vstack([head[0], head[1] + self.center @ head[0]])
        for _ in range(12 if head is None else 1):
            p = special.softmax(inputs @ w, 1) if softmax else special.expit(inputs @ w)
            example_hessians = p[:, None] * np.eye(3) - p[:, None] * p[..., None] * (
                1 if softmax else np.eye(3)
            )
            hessian = np.einsum(
                "nk,nkl,nd,ne->dkel", y >= 0, example_hessians, inputs, inputs, optimize=True
            )
            self.precision = hessian.reshape(w.size, -1) + np.diag(prior)
            gradient = (inputs.T @ ((p - y) * (y >= 0))).ravel() + prior * w.ravel()
            if head is None:
                w = w - np.linalg.solve(self.precision, gradient).reshape(w.shape)
        likelihood = np.log(p[y == 1]).sum() + (0 if softmax else np.log1p(-p[y == 0]).sum())
        occam_factor = np.linalg.slogdet(self.precision)[1] - np.log(prior).sum()
        self.w, self.log_evidence = w, likelihood - (prior @ w.ravel() ** 2 + occam_factor) / 2
        self.projection = np.eye(3) - softmax / 3

    def build_inputs(self, x):
        return np.c_[x - self.center, np.ones(len(x))]

    def logits(self, x):
        inputs = self.build_inputs(x)
        covariance = np.linalg.inv(self.precision).reshape(self.w.shape * 2)
        logit_covariance = np.einsum("nd,dkel,ne->nkl", inputs, covariance, inputs, optimize=True)
        return inputs @ self.w, self.projection @ logit_covariance @ self.projection


@pytest.fixture(scope="module", params=TASKS)
def case(request):
    x, y = generate_data(request.param)
    posterior = sevjax.laplace(x, y, "chexpert", labels=LABELS, prior_sigma=0.7)
    return request.param, x, y, posterior


def test_logits_match_closed_form(case):
    task, x, y, posterior = case
    new = generate_data(task, 20, seed=5)[0] * 2
    expected = BruteForce(x, y, task, 0.7).logits(new)
    for actual, expected_values in zip(posterior.logits(new), expected, strict=True):
        np.testing.assert_allclose(actual, expected_values, atol=3e-3, rtol=2e-3)


def test_table_matches_integrals_over_logits(case):
    task, x, _, posterior = case
    new = x[:1] + 4
    (mean,), (covariance,) = posterior.logits(new)
    row = posterior.predict(new).iloc[0]
    if task == "multi-label":

        def compute_moment(label_index, power):
            logit = stats.norm(mean[label_index], covariance[label_index, label_index] ** 0.5)
            return integrate.quad(lambda z: special.expit(z) ** power * logit.pdf(z), -30, 30)[0]

        first_moment, second_moment = (
            np.array([compute_moment(label_index, power) for label_index in range(3)])
            for power in (1, 2)
        )
        tolerance = 1e-3
    else:
        draws = np.random.default_rng(0).multivariate_normal(mean, covariance, 200_000, tol=1e-4)
        first_moment, second_moment = (
            (special.softmax(draws, 1) ** power).mean(0) for power in (1, 2)
        )
        tolerance = 0.05
    np.testing.assert_allclose(row[LABELS].astype(float), first_moment, rtol=tolerance, atol=1e-6)
    epistemic = row[[f"epistemic:{label}" for label in LABELS]].astype(float)
    np.testing.assert_allclose(
        epistemic, second_moment - first_moment**2, rtol=2 * tolerance, atol=1e-6
    )


@pytest.mark.parametrize("has_head", [False, True])
def test_default_prior_maximizes_evidence(case, has_head):
    task, x, y, fitted = case
    head = (fitted.kernel, fitted.bias) if has_head else None
    best = optimize.minimize_scalar(
        lambda sigma: -BruteForce(x, y, task, sigma, head).log_evidence, bounds=(0.05, 5)
    )
    actual = sevjax.laplace(x, y, "chexpert", labels=LABELS, head=head).prior_sigma
    assert actual == pytest.approx(best.x, rel=0.04)


def test_head_is_accepted_in_any_form_or_recovered_from_logits(case):
    task, x, y, _ = case
    kernel, bias = np.random.default_rng(0).normal(0, 0.2, (4, 3)), np.array([0.5, -1, 0])

    class Linear:
        weight = kernel.T

    Linear.bias = bias
    expected = BruteForce(x, y, task, 0.7, (kernel, bias)).logits(x[:9])
    forms = Linear(), {"kernel": jnp.array(kernel), "bias": bias}, (kernel.T, bias)
    for arguments in [{"logits": x @ kernel + bias}, *({"head": form} for form in forms)]:
        posterior = sevjax.laplace(
            jnp.array(x), y, "chexpert", labels=LABELS, prior_sigma=0.7, **arguments
        )
        for actual, expected_values in zip(posterior.logits(x[:9]), expected, strict=True):
            np.testing.assert_allclose(actual, expected_values, atol=1e-4, rtol=2e-3)


def test_logits_of_nonlinear_head_are_required_at_prediction(case):
    _, x, y, _ = case
    logits = np.sin(x[:, :3]) - 1
    posterior = sevjax.laplace(x, y, "chexpert", labels=LABELS, logits=logits)
    np.testing.assert_allclose(posterior.logits(x, logits=logits)[0], logits, atol=1e-6)
    with pytest.raises(InputError, match="logits too"):
        posterior.predict(x)


@pytest.mark.parametrize("task", TASKS)
def test_sampled_kronecker_hessian_approximates_exact_hessian(task):
    x, y = generate_data(task, 20_000, 12)
    data = RegressionData.from_features(np.float32(x), y == 1, y >= 0, task == "single-label")
    inputs = data.get_inputs(slice(300))[:, None]
    exact, factored = (
        laplace.fit_head(data, 1.0, name).covariance for name in ("exact", "kronecker")
    )
    totals = [
        np.trace(covariance.compute_logit_covariance(inputs), axis1=2, axis2=3).sum(1)
        for covariance in (exact, factored)
    ]
    assert np.median(abs(totals[1] / totals[0] - 1)) < 0.15


@pytest.mark.parametrize("task", TASKS)
def test_kronecker_posterior_preserves_base_rates(task):
    x, y = generate_data(task, 300, 100)
    x, y = x[(y >= 0).all(1)], y[(y >= 0).all(1)]
    table = sevjax.laplace(x, y, "chexpert", labels=LABELS, structure="kronecker").predict(x)
    np.testing.assert_allclose(table[LABELS].mean(), y.mean(0), rtol=0.02)


@pytest.mark.parametrize("task", TASKS)
def test_closed_form_leave_one_patient_out_matches_refit(task):
    x, y = generate_data(task, 90)
    data = RegressionData.from_features(np.float32(x), y == 1, y >= 0, task == "single-label")
    fit, patients = laplace.fit_head(data, 0.7), np.arange(90) // 3
    actual = laplace.compute_leave_out_logits(data, fit, patients)
    refits = [
        BruteForce(x[patients != patient], y[patients != patient], task, 0.7).logits(
            x[patients == patient]
        )
        for patient in range(30)
    ]
    means, covariances = map(np.concatenate, zip(*refits, strict=True))
    rows = np.concatenate(
        [groups.ravel() for groups in laplace._sample_patient_groups(patients, 1)]
    )
    assert abs(actual.means - means[rows]).mean() < 0.1 * abs(fit.logits - means).mean()
    assert (
        np.median(abs(actual.compute_covariances()[:, 0, 0] / covariances[rows, 0, 0] - 1)) < 0.05
    )


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("validated", [False, True])
def test_flag_rates_hold_with_many_features(task, validated):
    validation = generate_data(task, 1500, 200, seed=2) if validated else None
    posterior = sevjax.laplace(
        *generate_data(task, 1000, 200), "chexpert", labels=LABELS, validation=validation
    )
    table = posterior.predict(generate_data(task, 3000, 200, seed=3)[0])
    assert table.refer.mean() == pytest.approx(0.2, abs=0.04)
    assert table.unfamiliar.mean() == pytest.approx(0.05, abs=0.02)


def test_saved_posterior_gives_same_predictions(case, tmp_path):
    _, x, _, posterior = case
    posterior.save(file := tmp_path / "posterior.safetensors")
    pd.testing.assert_frame_equal(sevjax.load_laplace(file).predict(x), posterior.predict(x))
    file.write_bytes(
        file.read_bytes().replace(b'laplace\\", \\"format\\": 1', b'laplace\\", \\"format\\": 2')
    )
    with pytest.raises(InputError, match="format 2"):
        sevjax.load_laplace(file)
    safetensors.numpy.save_file({"kernel": x}, file)
    with pytest.raises(InputError, match="was not written by"):
        sevjax.load_laplace(file)


def test_tables_align_by_index_and_classes_by_name_or_number():
    x, y = generate_data("single-label")
    class_indices = np.where(y.max(1) < 0, -1, y.argmax(1))
    frame = pd.DataFrame(x, [f"case {row}" for row in range(len(x))], list("abcd"))
    names = pd.Series(np.array([*LABELS, "-1"])[class_indices], frame.index)[::-1]
    tables = [
        sevjax.laplace(*data, "chexpert", labels=LABELS, prior_sigma=0.7).predict(
            new, ids=frame.index
        )
        for *data, new in [(x, y, x), (x, class_indices, x), (frame, names, frame[list("dcba")])]
    ]
    for table in tables[1:]:
        # A p-value is a rank, which a rounding error may change by a whole step.
        stable_tables = [result.drop(columns="unfamiliar_p_value") for result in (table, tables[0])]
        pd.testing.assert_frame_equal(*stable_tables, atol=1e-3)


def test_binary_scikit_learn_head_keeps_classes_and_log_odds():
    x, y = generate_data("multi-label")
    names = np.where(y[:, 0] == 1, "sick", "healthy")
    model = LogisticRegression().fit(x, names)
    posterior = sevjax.laplace(x, names, head=model)
    assert posterior.head.hierarchy.labels == ("healthy", "sick")
    np.testing.assert_allclose(
        np.diff(posterior.logits(x)[0])[:, 0], model.decision_function(x), atol=1e-4
    )
    with pytest.raises(InputError, match="order of the head's classes"):
        sevjax.laplace(x, names, head=model, labels=["sick", "healthy"])
    with pytest.raises(InputError, match="order of the head's outputs"):
        sevjax.laplace(x, names, logits=model.decision_function(x))


def test_degenerate_data_gives_finite_outputs():
    x = np.random.default_rng(0).normal(size=(40, 60))
    x = np.c_[x, x[:, :1] * 1000, x[:, :1] * 1000, np.ones(40)]
    y = np.c_[x[:, 0] > 0, np.zeros(40), np.ones(40)]
    table = sevjax.laplace(x, y, "chexpert", labels=LABELS).predict(x)
    assert np.isfinite(table.select_dtypes("number")).all(axis=None)
    assert ((table.Edema > 0.5) == y[:, 0]).mean() > 0.9


X, Y = generate_data("multi-label", 60)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"features": np.where(np.arange(4) == 2, np.nan, X)}, "nan in row 0, column 2"),
        ({"features": X[:, :, None]}, "Pool a feature map"),
        ({"truth": Y[1:]}, "59 rows, for 60"),
        ({"truth": Y * 2}, "unknown"),
        ({"truth": np.where(np.arange(3) == 1, -1, Y)}, "no known value for 'Pneumonia'"),
        ({"truth": ["Edma"] * 60}, "Did you mean 'Edema'"),
        ({"task": "single-label"}, "exactly one"),
        ({"features": np.zeros((60, 20_000))}, "at most 16,384"),
        ({"prior_sigma": 0}, "above 0"),
        ({"head": (np.ones((5, 3)), np.ones(3))}, "4 features and 3 labels"),
        ({"logits": special.expit(X[:, :3])}, "as probabilities do"),
        ({"patients": [1, 2]}, "for 60 examples"),
    ],
)
def test_invalid_input_is_reported(change, message):
    with pytest.raises(InputError, match=message):
        sevjax.laplace(**{"features": X, "truth": Y, "labels": LABELS} | change)


def test_user_head_keeps_its_probabilities_under_any_prior(case):
    task, x, y, fitted = case
    logits = x @ fitted.kernel + fitted.bias
    expected = special.expit(logits) if task == "multi-label" else special.softmax(logits, 1)
    unaveraged, averaged = (
        sevjax.laplace(
            x[:40],
            y[:40],
            "chexpert",
            labels=LABELS,
            prior_sigma=5,
            logits=logits[:40],
            average=average,
        ).predict(x)
        for average in (False, True)
    )
    np.testing.assert_allclose(unaveraged[LABELS], expected, atol=1e-4)
    assert np.abs(averaged[LABELS] - expected).max(axis=None) > 0.02
    np.testing.assert_allclose(unaveraged["epistemic"], averaged["epistemic"])


def test_saved_posterior_keeps_its_stored_keys(case, tmp_path):
    case[-1].save(file := tmp_path / "posterior.safetensors")
    with safetensors.safe_open(file, "numpy") as stored:
        assert " ".join(sorted(stored.keys())) == "bias centre directions kernel noise roots"
        assert " ".join(json.loads(stored.metadata()["sevjax"])) == (
            "kind format policy head prior_sigma structure columns needs_logits keeps_probabilities"
        )
