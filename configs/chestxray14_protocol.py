"""Both DenseNets on all of ChestX-ray14, split as Nolde and Lasowski did. It needs an accelerator.

    sevjax sweep --config=configs/chestxray14_protocol.py --config.data.dir=DIR

We have not run it at this size, so its run time is unknown. Their deterministic network reached
an AUROC of 0.834.
"""

from sevjax.config import default_config
from sevjax.sweep import product


def get_config():
    config = default_config()
    config.train.recipe = "plain"
    config.data.split = "paper"
    config.data.image_size = 224
    config.train.epochs = 15
    config.train.batch_size = 64
    config.evaluation.noise_levels = (0.05, 0.1, 0.2, 0.4)
    config.evaluation.localise = True
    return config


def get_sweep():
    return product({"inference.method": ("deterministic", "mean_field")})
