"""Nolde and Lasowski's last Bayesian CheXNet, which reached an AUROC of 0.658 on the full data.

    python -m sevjax.main --config=configs/paper_bnn_chexnet_improved.py --config.data.dir=DIR

It uses Adagrad at 0.1, a weighted loss, and a prior of variance 1 around the pretrained weights.

On a subset at 64 px it reached an AUROC of 0.599, after 2 epochs that took 3 minutes on a CPU.
We have not run it at this file's size. Results: docs/methods/paper_reproduction.md.
"""

from pathlib import Path

from sevjax.config import load_config


def get_config():
    config = load_config(Path(__file__).with_name("paper_bnn_chexnet.py"))
    config.model.pretrained = True
    config.loss.name = "weighted_bce"
    config.train.batch_size = 64
    config.train.optimizer = "adagrad"
    config.train.learning_rate = 0.1
    config.inference.sigma_learning_rate = 0.1
    config.inference.prior_mean = "start"
    return config
