"""Nolde and Lasowski's two recipes, and ablations of the second.

    sevjax sweep --config=configs/paper_ablation.py --config.data.dir=DIR \\
        --config.data.image_size=64 --config.train.epochs=2 --config.inference.samples=8

On a subset of 5,116 images, expect macro AUROCs from 0.49 (their first recipe) to 0.72 (both faults
fixed), after about 20 minutes of training on a CPU. Results: docs/methods/paper_reproduction.md.
"""

from pathlib import Path

from sevjax.config import load_config

FIRST_RECIPE = {
    "model.pretrained": False,
    "loss.name": "bce",
    "train.optimizer": "adam",
    "train.learning_rate": 1e-3,
    "inference.sigma_learning_rate": 1e-3,
    "inference.prior_mean": "zero",
}
SMALL_SIGMA = {"inference.initial_sigma": 0.001}
LOW_LEARNING_RATE = {
    "train.optimizer": "adam",
    "train.learning_rate": 5e-4,
    "train.schedule": "one_cycle",
    "inference.sigma_learning_rate": 5e-3,
}


def get_config():
    config = load_config(Path(__file__).with_name("paper_bnn_chexnet_improved.py"))
    config.evaluation.unfamiliar_images = 0
    return config


def get_sweep():
    return {
        "paper_first": FIRST_RECIPE,
        "paper_improved": {},
        "small_sigma": SMALL_SIGMA,
        "gentle_steps": LOW_LEARNING_RATE,
        "small_sigma_gentle_steps": SMALL_SIGMA | LOW_LEARNING_RATE,
        "deterministic_gentle_steps": LOW_LEARNING_RATE | {"inference.method": "deterministic"},
    }
