"""Predict labels for new examples with a finished run."""

import argparse
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from sevjax.cli._outputs import add_force_argument, protect_outputs, validate_output_suffix
from sevjax.cli._process import configure_process
from sevjax.errors import InputError

if TYPE_CHECKING:
    from sevjax.prediction.predictor import Predictor

EXIT_UNREADABLE_INPUT = 3
_MAX_SKIPPED_MESSAGES = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run_dir", type=Path, metavar="RUN_DIR")
    images_help = "PNG, JPEG or DICOM; npz or Parquet for a run trained on features"
    add("images", nargs="+", metavar="FILE_OR_DIR", help=images_help)
    add("--out", type=Path, required=True, metavar="FILE.csv")
    add("--samples", type=int, help="plain Monte Carlo samples, instead of the run's estimator")
    pictures_help = "save a plot of each image's sampled probabilities and class activation map"
    add("--pictures", type=Path, metavar="DIR", help=pictures_help)
    add("--policy", metavar="FILE", help="a decision policy to use instead of the run's")
    add("--config", help="the config file of a run with a custom Flax module")
    add_force_argument(parser)
    parser.epilog = f"Exits with {EXIT_UNREADABLE_INPUT} if some files could not be read."


def run(arguments: argparse.Namespace) -> int:
    configure_process()
    from sevjax.api.runs import load_run
    from sevjax.policy.policy import format_flag_counts
    from sevjax.prediction.predictor import UnreadableImageWarning
    from sevjax.reporting.wording import describe_shift
    from sevjax.runtime.devices import enable_compilation_cache
    from sevjax.tables.io import write_table

    validate_output_suffix(arguments.out)
    pictures = {arguments.pictures: ["[0-9]*_*_cam.png"]}
    files = [path for path in arguments.images if Path(path).is_file()]
    inputs = [arguments.config, arguments.policy, *files]
    protect_outputs(arguments, [arguments.out], directories=pictures, inputs=inputs)
    enable_compilation_cache()
    options = {name: vars(arguments)[name] for name in ("config", "samples", "policy")}
    model = load_run(arguments.run_dir, **options)
    has_features = model.experiment.data.has_features
    if arguments.pictures and has_features:
        raise InputError(
            f"--pictures needs images, but {arguments.run_dir} was trained on features."
        )
    with warnings.catch_warnings(action="ignore", category=UnreadableImageWarning):
        table = model.predict(arguments.images)
    unreadable = table.attrs["unreadable"]
    for message in unreadable:
        print(f"sevjax: not scored: {message}", file=sys.stderr)
    skipped = table.attrs["skipped"]
    for message in skipped[:_MAX_SKIPPED_MESSAGES]:
        print(f"sevjax: skipped {message}", file=sys.stderr)
    if len(skipped) > _MAX_SKIPPED_MESSAGES:
        print(f"sevjax: skipped {len(skipped):,} such files in all", file=sys.stderr)
    if table.empty:
        raise InputError(f"No image could be read, so {arguments.out} was not written.")
    write_table(arguments.out, table)
    noun = "examples" if has_features else "images"
    print(
        f"Scored {len(table):,} of {len(table) + len(unreadable):,} {noun} into {arguments.out}: "
        f"{format_flag_counts(table)}."
    )
    print(*describe_shift(table.attrs["shift"], table.attrs["unfamiliar_signal"], noun))
    if arguments.pictures:
        _save_pictures(model, arguments.pictures, table.iloc[:, 0].tolist())
    return EXIT_UNREADABLE_INPUT if unreadable else 0


def _save_pictures(model: "Predictor", directory: Path, files: list[str]) -> None:
    from sevjax.prediction.views import build_explanations
    from sevjax.reporting.plots.explanations import ExplainedImage, save_explanations

    directory.mkdir(0o700, parents=True, exist_ok=True)  # Owner-only: it holds patient images.
    # The row number disambiguates images with the same name in different directories.
    for row, file in enumerate(files, 1):
        image, path = model.decode(file), directory / f"{row}_{Path(file).stem}_cam.png"
        case = ExplainedImage(image, build_explanations(model, image[None]))
        save_explanations(path, model.head.hierarchy.labels, [case])
    print(f"Saved the plots in {directory}.")
