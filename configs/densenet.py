"""A deterministic DenseNet-121 on ChestX-ray14 (CheXNet), the baseline for `bnn_densenet.py`.

    python -m sevjax.main --config=configs/densenet.py --config.data.dir=DIR

On a subset of 5,116 images, expect a macro AUROC of 0.778 (one seed), or 0.773 at 112 px (two).
At the measured throughput, training takes 25 minutes on two cores, or 1 minute on an H100.
Each `model.name` selects its own pretrained weights and recipe. Results: docs/reference/models.md.

Without `data.dir` it is a demonstration on synthetic images.
"""

from sevjax.config import default_config


def get_config():
    config = default_config()
    config.demonstration = True
    config.data.name = "chestxray14"
    config.data.image_size = 224
    config.model.name = "densenet121"
    config.model.pretrained = True
    config.train.epochs = 10
    config.train.batch_size = 32
    return config
