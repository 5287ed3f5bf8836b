"""Reproduces Nolde and Lasowski's Figs. 1, 3 and 4 from a deterministic and a Bayesian run.

    python benchmarks/paper_figures.py RUN OTHER_RUN --out FILE.png

If the dataset has bounding boxes, it plots the first test image with a box for each of `--labels`.
Otherwise it plots the last run's least and most uncertain test images, and an OOD image.
"""

import argparse

import numpy as np

from sevjax.api.runs import load_run
from sevjax.core.uncertainty import mutual_information
from sevjax.data.dataset import load_dataset
from sevjax.data.images.idx import read_idx_images
from sevjax.prediction.views import build_explanations
from sevjax.reporting.plots.explanations import ExplainedImage, save_explanations
from sevjax.runtime.devices import enable_compilation_cache

CANDIDATE_COUNT = 512


def select_box_cases(dataset, labels):
    boxes = dataset.boxes[dataset.boxes["id"].isin(dataset.test.ids)].sort_values("id")
    for label in labels:
        image_id, image_boxes = next(iter(boxes[boxes["label"] == label].groupby("id")))
        row = np.flatnonzero(dataset.test.ids == image_id)[0]
        corners = image_boxes[["x", "y", "width", "height"]].to_numpy(float)
        yield build_case(dataset, row)._replace(map_label=label, boxes=corners)


def select_uncertainty_cases(dataset, model):
    samples = model.sample(dataset.test.get_images(slice(CANDIDATE_COUNT)))
    uncertainty = mutual_information(samples, dataset.multi_label)
    yield from (
        build_case(dataset, int(row)) for row in (uncertainty.argmin(), uncertainty.argmax())
    )
    experiment = model.experiment
    if ood_directory := experiment.evaluation.foreign_dir:
        yield ExplainedImage(
            read_idx_images(ood_directory, experiment.data.image_size, dataset.channels, 1)[0], []
        )


def build_case(dataset, row):
    true_labels = np.array(dataset.labels)[dataset.test.truth[row] == 1]
    return ExplainedImage(dataset.test.get_images([row])[0], [], set(true_labels))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--labels", nargs="+", default=["Cardiomegaly", "Effusion"])
    parser.add_argument("--out", required=True)
    arguments = parser.parse_args()
    enable_compilation_cache()
    models = [load_run(directory, samples=50, batch_size=2) for directory in arguments.runs]
    dataset = load_dataset(models[0].experiment.data)
    if dataset.boxes.empty:
        cases = list(select_uncertainty_cases(dataset, models[-1]))
    else:
        cases = list(select_box_cases(dataset, arguments.labels))
    images = np.stack([case.image for case in cases])
    for model in models:
        for case, explanation in zip(cases, build_explanations(model, images), strict=True):
            case.explanations.append(explanation)
    save_explanations(arguments.out, dataset.labels, cases)


if __name__ == "__main__":
    main()
