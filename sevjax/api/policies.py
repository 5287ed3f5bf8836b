"""The implementations of `sevjax.calibrate` and `sevjax.apply_policy`."""

from typing import Any

import pandas as pd

from sevjax.evaluation.policy_fitting import DecisionOptions, calibrate_with_examples
from sevjax.experiment.policies import PolicySource, load_policy
from sevjax.policy.policy import Policy
from sevjax.prediction.table import build_decision_table
from sevjax.scoring.keywords import validate_keywords
from sevjax.tables.hierarchies import HierarchySource
from sevjax.tables.table import ReadOptions


def calibrate(
    predictions: Any, truth: Any = None, hierarchy: HierarchySource = None, **options: Any
) -> Policy:
    """Fits a policy that maps this model's probabilities to decisions.

    Without a risk bound, the tables fit the recalibration. With any bound, they are used for
    risk control (Learn then Test) and fit nothing else that affects a decision. Risks are means
    over patients.

    Args:
      predictions: As for `sevjax.score`, or the directory of a finished run.
      truth: As for `sevjax.score`. Omit it for a run.
      hierarchy: As for `sevjax.score`. Omit it for a run.
      **options: `max_missed`, the largest severity-weighted fraction of findings to miss;
        `min_recall`, {label: recall}; `rule_out`, the fraction of examples with a finding that must
        not be dismissed; `confidence` that all bounds hold, 0.95 by default; `referral_share`, the
        referral rate, 0.2 by default; `validation`, (predictions, truth) of other patients for
        recalibration; and the costs, `rule`, `patients`, `unit` and read options of `sevjax.score`.

    Returns:
      The policy. Its `save(path)` method writes JSON.

    Raises:
      InputError: The tables cannot be read, or have too few patients for a bound.

    Example:
      >>> rng = np.random.default_rng(0)
      >>> p = rng.beta(1, 3, (2000, 2))
      >>> truth = (rng.random(p.shape) < p).astype(int)
      >>> policy = sevjax.calibrate(p, truth, labels=["Mass", "Nodule"], max_missed=0.1)
      >>> sevjax.apply_policy(policy, np.array([[0.2, 0.01]]))["decision"].tolist()
      ['Mass']
    """
    validate_keywords(calibrate, options, calibrate_with_examples, DecisionOptions, ReadOptions)
    return calibrate_with_examples(predictions, truth, hierarchy, **options).policy


def apply_policy(policy: PolicySource, predictions: Any, **read_options: Any) -> pd.DataFrame:
    """Returns the policy's decisions for unlabeled predictions, as `sevjax decide` does.

    Args:
      policy: A `Policy`, its file, or a run directory.
      predictions: As for `sevjax.score`. An array's columns are the policy's labels, in order.
      **read_options: `logits=True`, `id_column` or `study_column`, as for `sevjax.score`.

    Returns:
      One row per example, or per study if the policy was fitted by study. The columns are `id`,
      `decision`, `expected_severity`, `refer` and, for a rule-out policy, `dismiss`.

    Raises:
      InputError: The predictions do not match the policy.

    Example:
      >>> policy = sevjax.Policy(sevjax.load_hierarchy("flat", ["Mass", "Nodule"]), True)
      >>> sevjax.apply_policy(policy, np.array([[0.3, 0.9], [0.1, 0.1]]))["decision"].tolist()
      ['Mass|Nodule', '']
    """
    validate_keywords(apply_policy, read_options, ReadOptions)
    return build_decision_table(predictions, load_policy(policy), ReadOptions(**read_options))
