import numpy as np
import pytest

import sevjax

PROBABILITIES, TRUTH = np.array([[0.7], [0.2]]), np.array([[1], [0]])
ARGUMENTS = {
    "score": (PROBABILITIES, TRUTH),
    "calibrate": (PROBABILITIES, TRUTH),
    "compare": ([PROBABILITIES, PROBABILITIES], TRUTH),
    "apply_policy": ("missing_policy.json", PROBABILITIES),
}


@pytest.mark.parametrize(
    ("name", "keyword", "suggestion"),
    [
        ("score", "bootstraps", "bootstrap"),
        ("score", "patient_col", "patient_column"),
        ("calibrate", "max_miss", "max_missed"),
        ("calibrate", "misscost", "miss_cost"),
        ("calibrate", "lables", "labels"),
        ("compare", "groupby", "group_by"),
        ("apply_policy", "logit", "logits"),
    ],
)
def test_misspelled_keyword_error_names_public_function(name, keyword, suggestion):
    with pytest.raises(TypeError) as error:
        getattr(sevjax, name)(*ARGUMENTS[name], **{keyword: 1})
    assert str(error.value) == (
        f"{name}() got an unexpected keyword argument {keyword!r}. Did you mean {suggestion!r}?"
    )
