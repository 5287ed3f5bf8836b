"""Every inference method on a small ResNet-18, under corruption and on another hospital's X-rays.

    sevjax sweep --config=configs/uncertainty_methods.py --config.data.dir=DIR \\
        --config.evaluation.foreign_dir=KERMANY/test
    sevjax grid runs/uncertainty_methods/grid.json --brief --out results/uncertainty.json

Each starts from the weights of the first run. Allow 10 minutes on two cores. Results:
docs/methods/bayesian_inference.md.
"""

from sevjax.bayes.variational import ESTIMATORS
from sevjax.config import default_config

BASE_RUN, RESEEDED_RUN = "deterministic", "deterministic_seed1"
ONE_MORE_EPOCH = {
    "train.start_from": BASE_RUN,
    "train.epochs": 1,
    "train.learning_rate": 1e-4,
    "train.scope": "last_block",
    "inference.scope": "last_block",
}
JOINT = ONE_MORE_EPOCH | {
    "inference.method": "mean_field",
    "inference.fit": "joint",
    "inference.beta": 0.01,
    "inference.head_beta": 0.0,
    "inference.head_prior_sigma": 0.05,
    "inference.initial_sigma": 0.3,
}
FROZEN_WEIGHTS = {"train.start_from": BASE_RUN, "train.epochs": 0}
LAST_LAYER = FROZEN_WEIGHTS | {"inference.scope": "head"}
# The prior is wide enough for the data to determine much of the variance under NUTS and SVI.
TRUE_POSTERIOR = LAST_LAYER | {"inference.prior_sigma": 0.02}


def get_config():
    config = default_config()
    config.data.name = "chestxray14"
    config.data.image_size = 64
    config.model.name = "resnet18"
    config.model.pretrained = True
    config.train.recipe = "plain"
    config.train.learning_rate = 1e-3
    config.train.epochs = 3
    config.inference.samples = 16
    config.evaluation.unfamiliar_images = 200
    config.evaluation.noise_levels = (0.05,)
    return config


def get_sweep():
    return {
        BASE_RUN: {},
        RESEEDED_RUN: {"seed": 1},
        "default": FROZEN_WEIGHTS | {"inference.method": "mean_field"},
        "temperature": LAST_LAYER | {"inference.method": "temperature"},
        "ensemble": {
            "inference.method": "ensemble",
            "inference.member_runs": (BASE_RUN, RESEEDED_RUN),
        },
        "laplace": LAST_LAYER | {"inference.method": "laplace"},
        "nuts": TRUE_POSTERIOR | {"inference.method": "nuts"},
        "svi": TRUE_POSTERIOR | {"inference.method": "svi", "inference.rotate": False},
        "svi_rotated": TRUE_POSTERIOR | {"inference.method": "svi"},
        "head_unrotated": LAST_LAYER
        | {"inference.method": "mean_field", "inference.rotate": False},
        "dropout": ONE_MORE_EPOCH | {"inference.method": "dropout"},
        **{f"joint_{name}": JOINT | {"inference.estimator": name} for name in ESTIMATORS},
    }
