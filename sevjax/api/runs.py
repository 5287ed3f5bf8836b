"""`sevjax.load_run` and `sevjax.predict`."""

import dataclasses

import pandas as pd

from sevjax.config import load_config, resolve
from sevjax.errors import validate_choice
from sevjax.experiment.policies import PolicySource, load_policy
from sevjax.experiment.run_directory import RunDirectory
from sevjax.prediction.predictor import FeaturePredictor, Inputs, PathLike, Predictor


def load_run(
    folder: PathLike,
    *,
    config: PathLike | None = None,
    samples: int | None = None,
    batch_size: int | None = None,
    policy: PolicySource | None = None,
    precision: str = "float32",
) -> Predictor:
    """Loads a finished run. Nothing in its directory is executed, and nothing outside it is read.

    Args:
      folder: The run directory.
      config: For a run of your own Flax module, the config file that defines it.
      samples: The number of plain Monte Carlo weight samples. By default it uses the estimator
        of the run's report.
      batch_size: The number of images per batch, which affects the outputs only by rounding. By
        default it is chosen for the device and the number of images in each call.
      policy: A policy from `sevjax.calibrate`, to use instead of the run's own.
      precision: "bfloat16" is faster on some devices, but a flag may then depend on the batch.

    Returns:
      The model, whose `predict`, `features`, `sample` and `maps` stay compiled between calls.

    Example:
      >>> model = sevjax.load_run("runs/first")
      >>> len(model.predict("xrays"))
      1
    """
    stored = load_config(RunDirectory.open_finished(folder).config_file)
    validate_choice("precision", precision, ("float32", "bfloat16"))
    overrides: dict[str, object] = {"train.precision": precision}
    if config is not None:
        overrides["model.module"] = load_config(config).model.module
    if samples is not None:
        overrides["inference.samples"] = samples
    experiment = resolve(stored, overrides)
    predictor_class = FeaturePredictor if experiment.data.has_features else Predictor
    model = predictor_class.load(folder, experiment, batch_size)
    if samples is not None:
        saved_model = dataclasses.replace(model.saved_model, backbone_sample_count=None)
        model = dataclasses.replace(model, saved_model=saved_model)
    return model if policy is None else dataclasses.replace(model, policy=load_policy(policy))


def predict(
    folder: PathLike,
    paths: Inputs,
    *,
    config: PathLike | None = None,
    samples: int | None = None,
    policy: PolicySource | None = None,
) -> pd.DataFrame:
    """Predicts image files, and the images in directories, with the run in `folder`.

    Args:
      folder: The run directory.
      paths: Files and directories, or a uint8 [N, S, S, C] array of images. A run on features
        takes npz or Parquet files, or an [N, C] array.
      config: For a run of your own Flax module, the config file that defines it.
      samples: The number of weight samples per image. By default, as in the run's report.
      policy: A policy from `sevjax.calibrate`, to use instead of the run's own.

    Returns:
      One row per image: `path`, each label's probability, `aleatoric`, `epistemic`,
      `mutual_information`, the `decision`, its `expected_severity`, the referral flag `refer`, the
      out-of-distribution flag `unfamiliar` and its `unfamiliar_p_value`, then both uncertainties by
      label and the node marginals. `.attrs["shift"]` holds a test of the whole batch for dataset
      shift. An unreadable file has no row: it raises a warning, and is listed in
      `.attrs["unreadable"]`. Files that are not images are listed in `.attrs["skipped"]`.

    Example:
      >>> sevjax.predict("runs/first", "xrays")["path"].tolist()
      ['xrays/chest.png']
    """
    return load_run(folder, config=config, samples=samples, policy=policy).predict(paths)
