import shutil

import pytest

from sevjax.errors import InputError
from sevjax.training.run import run


def test_ensemble_of_identical_members_raises(make_experiment, deterministic_run, tmp_path):
    untrained = {"inference.method": "ensemble", "train.epochs": 0}
    untrained["train.start_from"] = str(deterministic_run)
    with pytest.raises(InputError, match=r"same network\. Name finished runs"):
        run(make_experiment(untrained), tmp_path / "ensemble")
    copy = shutil.copytree(deterministic_run, tmp_path / "copy")
    with pytest.raises(InputError, match="copy, which have the same weights"):
        run(
            make_experiment(untrained | {"inference.member_runs": f"{deterministic_run},{copy}"}),
            tmp_path / "ensemble",
        )
