"""Nolde and Lasowski's first Bayesian CheXNet, which did not learn, as a baseline.

    python -m sevjax.main --config=configs/paper_bnn_chexnet.py --config.data.dir=DIR

It uses random initialization, a N(0, 1) prior, the untempered ELBO and Adam. The paper gives no
initial σ or learning rate, so these are the defaults of TensorFlow Probability and Keras. Add
--config.data.split=paper for its 93.5 / 6 / 0.5% split.

Expect chance-level AUROC: 0.486 on a subset at 64 px, after 2 epochs that took 8 minutes on a CPU.
We have not run it at this file's size. Results: docs/methods/paper_reproduction.md.
"""

from sevjax.config import default_config


def get_config():
    config = default_config()
    config.train.recipe = "plain"
    config.model.pretrained = False
    config.train.epochs = 17
    config.train.learning_rate = 1e-3
    config.train.schedule = "constant"
    config.train.augmentation = 0.0
    config.inference.method = "mean_field"
    config.inference.fit = "joint"
    config.inference.beta = 1.0
    config.inference.head_beta = 0.0
    config.inference.prior_mean = "zero"
    config.inference.prior_sigma = 1.0
    config.inference.initial_sigma = 0.05
    config.inference.sigma_learning_rate = 1e-3
    return config
