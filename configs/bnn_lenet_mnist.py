"""A mean-field LeNet-5 on MNIST, with means and σ learned jointly.

    python -m sevjax.main --config=configs/bnn_lenet_mnist.py

Expect a test accuracy of 0.9924, in two minutes on one core.
Add --config.evaluation.foreign_dir=DIR with notMNIST's IDX file for out-of-distribution detection.
Results: docs/methods/paper_reproduction.md.
"""

from pathlib import Path

from sevjax.config import load_config


def get_config():
    config = load_config(Path(__file__).with_name("lenet_mnist.py"))
    config.inference.method = "mean_field"
    config.inference.fit = "joint"
    config.inference.samples = 50
    config.inference.beta = 0.1
    config.inference.head_beta = 0.0
    config.inference.prior_mean = "zero"
    config.inference.prior_sigma = 0.2
    config.inference.initial_sigma = 0.05
    config.inference.sigma_learning_rate = 1e-2
    return config
