"""A mean-field Bayesian DenseNet-121 on ChestX-ray14, with the AUROC of `densenet.py`.

    python -m sevjax.main --config=configs/bnn_densenet.py --config.data.dir=DIR

On a subset of 5,116 images, expect a macro AUROC of 0.773 at 112 px (two seeds). It adds one epoch
and the Monte Carlo forward passes to the run time of `densenet.py`.
Results: docs/methods/bayesian_inference.md.

Without `data.dir` it is a demonstration on synthetic images, which takes about a minute.
"""

from pathlib import Path

from sevjax.config import load_config


def get_config():
    config = load_config(Path(__file__).with_name("densenet.py"))
    config.inference.method = "mean_field"
    config.inference.scope = "all"
    config.inference.fit = "two_stage"
    config.inference.variance_epochs = 1
    config.inference.samples = 50
    return config
