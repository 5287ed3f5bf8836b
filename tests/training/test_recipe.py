"""Tests each component of the fine-tuning recipe, and how a config selects a recipe."""

import json
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import linen as nn

from sevjax.bayes.variational import Prior
from sevjax.config import default_config, load_config, resolve
from sevjax.config.recipes import PLAIN_RECIPE, TUNED_RECIPES
from sevjax.data.augmentation import augment_images
from sevjax.errors import InputError
from sevjax.files.migrations import ADDED_KEYS
from sevjax.models.architectures import ARCHITECTURES, Identity
from sevjax.models.backbones.convnext import convnext
from sevjax.models.backbones.layers import BatchNorm, dense
from sevjax.models.backbones.vit import TIMM, vit
from sevjax.models.network import HEAD_KERNEL, Classifier, Network
from sevjax.training.steps import StepContext, make_weight_fitter, unpack_weights

ROOT = Path(__file__).parents[2]
RNG = np.random.default_rng(0)
BATCH = {"image": RNG.integers(0, 256, (8, 1, 1, 3), np.uint8), "target": RNG.normal(size=(8, 1))}
SGD = {"train.optimizer": "sgd", "train.schedule": "constant", "train.augmentation": 0}


class Layers(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        # The names are not alphabetical, so that only creation order gives the right depths.
        return dense(BatchNorm(train, name="m")(dense(dense(x, 3, "z"), 3, "y")), 3, "a")


class SquaredErrorHead:
    @staticmethod
    def loss(logits, targets):
        return ((logits - targets) ** 2).sum(-1)


NETWORK = Network(Classifier(Layers(), Identity(), 1), (1, 1, 3))
INITIAL_WEIGHTS = {
    path: RNG.random(leaf.shape, np.float32) for path, leaf in NETWORK.shapes.items()
}


def run_steps(experiment, steps):
    """Returns the weights after each step, and the weights of the final posterior."""
    fitter = make_weight_fitter(StepContext(experiment, NETWORK, SquaredErrorHead(), 80))
    state, step, trajectory = (
        fitter.init_state(INITIAL_WEIGHTS, Prior({}, {})),
        jax.jit(fitter.step),
        [],
    )
    for _ in range(steps):
        state = jax.device_get(step(state, BATCH)[0])
        trajectory.append(
            unpack_weights(state.non_trainable) | unpack_weights(state.params.weights)
        )
    return trajectory, fitter.get_posterior(state).weights


def compute_first_update(experiment):
    weights = run_steps(experiment, 1)[1]
    return {
        path: weights[path] - INITIAL_WEIGHTS[path]
        for path in INITIAL_WEIGHTS
        if path.startswith("params/")
    }


def test_layer_decay_scales_clipped_updates(make_experiment):
    sgd = SGD | {"train.learning_rate": 1.0}
    baseline = compute_first_update(make_experiment(sgd))
    norm = np.sqrt(sum(np.square(update).sum() for update in baseline.values()))
    settings = {"train.layer_decay": 0.9, "train.head_learning_rate": 5, "train.clip_norm": 0.5}
    updates = compute_first_update(make_experiment(sgd | settings))
    factors = {"z": 0.9**8, "y": 0.9**4, "m": 0.9**4, "a": 1, "head": 5}
    assert norm > 0.5
    for path, update in updates.items():
        expected = baseline[path] * 0.5 / norm * factors[path.split("/")[-2]]
        np.testing.assert_allclose(update, expected, atol=1e-5)


def test_final_model_is_ema_of_weights_and_batch_stats(make_experiment):
    # Two epochs of five steps: a span of 0.4 is four steps.
    trajectory, averaged = run_steps(make_experiment(SGD | {"train.ema_span": 0.4}), 6)
    assert not np.allclose(trajectory[-1][HEAD_KERNEL], averaged[HEAD_KERNEL])
    for path, weight in averaged.items():
        expected = np.average(
            [weights[path] for weights in trajectory], 0, 0.75 ** np.arange(5, -1, -1)
        )
        np.testing.assert_allclose(weight, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("warm_up", [0.01, 0.1, 0.99])
def test_schedule_is_finite_when_warm_up_is_under_one_update(make_experiment, warm_up):
    settings = {"train.warm_up": warm_up, "train.batch_size": 80, "train.augmentation": 0}
    assert np.isfinite(run_steps(make_experiment(settings), 2)[1][HEAD_KERNEL]).all()


def test_brightness_and_contrast_span_their_ranges():
    levels = np.broadcast_to(np.float32([0, 0.4]), (500, 4, 4, 2))
    jittered = np.asarray(augment_images(jax.random.key(0), levels, 1.0, 0, 0.2, 0.25))[:, 0, 0]
    np.testing.assert_allclose([jittered[:, 0].min(), jittered[:, 0].max()], [-0.2, 0.2], atol=0.01)
    gains = (jittered[:, 1] - jittered[:, 0]) / 0.4
    np.testing.assert_allclose([gains.min(), gains.max()], [0.75, 1.25], atol=0.01)


def test_crop_stays_inside_image_and_respects_max_fraction(monkeypatch):
    for name, identity in (("MAX_DEGREES", 0), ("MAX_ZOOM", 1.0), ("MAX_SHIFT", 0)):
        monkeypatch.setattr(f"sevjax.data.augmentation.{name}", identity)
    ramp = np.broadcast_to(np.linspace(-1, 1, 64, dtype=np.float32)[:, None], (300, 4, 64, 1))
    rows = np.asarray(augment_images(jax.random.key(0), ramp, 1.0, 0.25))[:, 0, :, 0]
    crop_fractions = (rows[:, -1] - rows[:, 0]) / 2
    np.testing.assert_allclose([crop_fractions.min(), crop_fractions.max()], [0.75, 1], atol=0.01)
    assert (np.diff(rows) > 0).all()


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_model_name_selects_valid_recipe(name):
    flags = {"model.name": name, "model.weights": "custom", "data.dir": "data"}
    experiment = resolve(load_config("configs/densenet.py"), flags)
    stored = experiment.to_json()
    assert {
        key: stored[key.split(".")[0]][key.split(".")[1]] for key in PLAIN_RECIPE
    } == TUNED_RECIPES[name]
    assert resolve(stored) == experiment


def test_explicit_setting_overrides_recipe():
    def resolve_train(**settings):
        return resolve(
            default_config(), {f"train.{key}": value for key, value in settings.items()}
        ).train

    assert (
        resolve_train().ema_span
        > 0
        == resolve_train(ema_span="0").ema_span
        == resolve_train(recipe="plain").ema_span
    )
    assert (
        resolve_train(learning_rate=1e-5).head_learning_rate
        == resolve_train().head_learning_rate
        > 0
    )
    assert resolve_train(learning_rate=0.1).head_learning_rate == 0
    assert resolve_train(learning_rate=1e-5, scope="head").head_learning_rate == 0
    with pytest.raises(InputError, match="densenet121 has no residual branches"):
        resolve_train(stochastic_depth=0.1)


def test_format_1_pretrained_run_keeps_plain_recipe(tmp_path):
    stored = json.loads((ROOT / "tests" / "stored_run" / "config.json").read_text())
    stored["model"] |= {"name": "densenet121", "pretrained": True, "module": None}
    (tmp_path / "config.json").write_text(json.dumps(stored))
    experiment = resolve(load_config(tmp_path / "config.json"))
    for key in PLAIN_RECIPE.keys() & ADDED_KEYS.keys():
        section, name = key.split(".")
        assert getattr(getattr(experiment, section), name) == PLAIN_RECIPE[key]


def test_bundled_recipes_match_validation_results():
    results = json.loads((ROOT / "results" / "fine_tuning.json").read_text())
    measured = results["chosen"].keys() & TUNED_RECIPES.keys()
    assert len(measured) == 9
    for name in measured:
        run = results["runs"][f"{results['chosen'][name]}-seed0"]
        settings = results["common_settings"] | run["settings"]
        assert TUNED_RECIPES[name] == {key: settings[key] for key in PLAIN_RECIPE}, name
    members = runpy.run_path(str(ROOT / "configs" / "ensemble.py"))["MEMBERS"]
    assert list(members) == results["chosen"]["ensemble_chosen"]


def test_custom_weights_use_their_input_scaling_under_any_recipe():
    flags = {"model.weights": "custom", "train.recipe": "plain"}
    assert resolve(default_config(), flags).model.input_scaling == "own"


@pytest.mark.parametrize(
    "parts", [convnext((1, 1), 8, 0.1), vit(TIMM, 4, 64, 2, 0.1)], ids=["convnext", "vit"]
)
@pytest.mark.parametrize("estimator", ["flipout", "local_reparameterisation", "dropout"])
def test_estimators_cover_every_kernel_of_convnext_and_vit(parts, estimator, make_experiment):
    network = Network(Classifier(*parts, 1), (8, 8, 1), "bfloat16")
    kernels = {
        path: np.ones(network.shapes[path].shape, np.float32) for path in network.get_kernel_paths()
    }
    joint = {"inference.method": "mean_field", "inference.fit": "joint"}
    settings = {} if estimator == "dropout" else joint | {"inference.estimator": estimator}
    context = StepContext(make_experiment(settings | SGD), network, SquaredErrorHead(), 80)
    fitter = make_weight_fitter(context, () if settings else network.get_kernel_paths()[1:])
    prior = Prior(kernels, dict.fromkeys(kernels, np.float32(1))) if settings else Prior({}, {})
    state = fitter.init_state(
        {path: np.ones(leaf.shape, np.float32) for path, leaf in network.shapes.items()}, prior
    )
    batch = BATCH | {"image": np.zeros((8, 8, 8, 1), np.uint8)}
    after = jax.eval_shape(lambda: fitter.get_posterior(fitter.step(state, batch)[0]))
    assert (
        set(after.stochastic_paths) >= set(network.get_kernel_paths()[1:])
        and None not in network.layers.values()
    )
