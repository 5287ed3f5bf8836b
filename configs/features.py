"""A linear head with a Laplace posterior, on precomputed features from any model.

    python -m sevjax.main --config=configs/features.py --config.data.dir=FILE.npz

Without `data.dir` it is a demonstration on synthetic ECG-like signals, which reaches a macro AUROC
of 0.96 in about ten seconds on one core. See docs/how-to/train.md.
"""

from sevjax.config import default_config


def get_config():
    config = default_config()
    config.demonstration = True
    config.data.name = "features"
    config.train.epochs = 20
    config.train.batch_size = 128
    config.train.learning_rate = 1e-3
    config.inference.method = "laplace"
    return config
