"""Checks that new scores are of the kind and the precision that a policy was fitted on."""

from sevjax.errors import InputError
from sevjax.policy.policy import Policy
from sevjax.schemas.examples import Examples

_SIGNIFICANCE_LEVEL = 0.01
# Fewer rows may be round numbers that were typed as an example.
_MIN_ROWS_TO_INFER_ROUNDING = 20
# The largest rounding error that is accepted, as a fraction of a guarantee's threshold.
_MAX_RELATIVE_ERROR = 0.05


def validate_scores(examples: Examples, policy: Policy, source: str) -> None:
    """Rejects scores that were thresholded or rounded, unless the calibration scores were too."""
    profile, reference = examples.score_profile, policy.scores
    if profile is None or examples.has_hard_predictions or not (reference or policy.guarantees):
        return
    if profile.are_logits:
        if profile.is_unit_range and reference and not reference.are_logits:
            raise InputError(
                f"{source}: all values are in [0, 1], and the policy was fitted on probabilities. "
                "Omit `logits` (--logits), and convert any logits to probabilities."
            )
        return
    decimals = profile.decimals
    if decimals == len(profile.rounded_counts):
        return
    # Laplace's rule of succession gives the probability that one row is this round by chance.
    counts = (reference.rounded_counts[decimals], reference.row_count) if reference else (0, 0)
    p_value = ((counts[0] + 1) / (counts[1] + 2)) ** profile.row_count
    if p_value > _SIGNIFICANCE_LEVEL or (reference and reference.decimals <= decimals):
        return
    if decimals == 0:
        raise InputError(
            f"{source}: every value is 0 or 1, but the policy was fitted on probabilities, and "
            "does not hold for thresholded predictions. Pass the model's probabilities."
        )
    threshold = _find_min_threshold(policy)
    is_coarse = 0 < _MAX_RELATIVE_ERROR * threshold < 0.5 * 10**-decimals
    if reference and is_coarse and profile.row_count >= _MIN_ROWS_TO_INFER_ROUNDING:
        raise InputError(
            f"{source}: the probabilities are rounded to multiples of {10**-decimals:g}, and those "
            f"that the policy was fitted on were not. Its threshold of {threshold:.2g} does not "
            "hold for them. Pass unrounded probabilities, or calibrate on rounded ones."
        )


def _find_min_threshold(policy: Policy) -> float:
    """Returns the lowest probability threshold of the guarantees, or 0 if there is none."""
    thresholds = [
        1 / (1 + item.operating_point)
        if item.bound.kind == "missed_share"
        else item.operating_point
        for item in policy.guarantees
    ]
    return min(filter(None, thresholds), default=0)
