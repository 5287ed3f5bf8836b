"""Srivastava and Mishra's Tables 1 and 2 at full size. It needs CheXpert and an accelerator.

    sevjax sweep --config=configs/chexpert_protocol.py --config.data.dir=DIR

`python -m sevjax.main` with the same flags trains one run, DenseNet-121 with `bce`. We have not
run it on CheXpert, so its result and run time are unknown.
"""

import runpy
from pathlib import Path

from sevjax.config import default_config


def get_config():
    config = default_config()
    config.train.recipe = "plain"
    config.data.name = "chexpert"
    config.data.split = "paper"
    config.data.image_size = 224
    config.train.epochs = 25
    config.train.batch_size = 64
    config.train.learning_rate = 1e-3
    config.train.schedule = "constant"
    return config


def get_sweep():
    return runpy.run_path(str(Path(__file__).with_name("severity_grid.py")))["build_main_grid"]()
