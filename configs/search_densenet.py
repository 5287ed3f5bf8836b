"""A search over the optimizer, learning rate and batch size that minimizes validation severity.

    sevjax sweep --config=configs/search_densenet.py --config.data.dir=DIR --trials 20

Each trial takes about as long as `densenet.py`. We have no result for it.
"""

from pathlib import Path

from sevjax.config import load_config


def get_config():
    return load_config(Path(__file__).with_name("densenet.py"))


def get_trial(trial):
    return {
        "train.optimizer": trial.suggest_categorical("optimizer", ["adam", "adagrad", "sgd"]),
        "train.learning_rate": trial.suggest_float("learning_rate", 1e-4, 0.1, log=True),
        "train.batch_size": trial.suggest_categorical("batch_size", [16, 32, 64]),
    }
