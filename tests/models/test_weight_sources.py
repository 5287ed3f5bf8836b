import json
from unittest.mock import MagicMock

import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

from sevjax.errors import InputError
from sevjax.models.architectures import ARCHITECTURES, ModelOptions
from sevjax.models.pretrained import find_weights
from sevjax.models.scaling import IMAGENET, Scaling

COMMIT = "0" * 40
TIMM = {
    "architecture": "resnet18",
    "label_names": ["Mass", "Edema"],
    "pretrained_cfg": {"mean": [0.4, 0.4, 0.4], "std": [0.2, 0.2, 0.2]},
}
DINOV2 = {"model_type": "dinov2", "hidden_size": 768, "num_attention_heads": 12}


def write_model_directory(directory, **configs):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "model.safetensors").touch()
    for name, content in configs.items():
        (directory / f"{name}.json").write_text(json.dumps(content))
    return directory


def resolve_weights(weights, name="resnet18"):
    return find_weights(ModelOptions(name, weights=str(weights)))


@pytest.fixture(autouse=True)
def add_snapshot(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def write_snapshot(repository, commit, **configs):
        directory = tmp_path / f"models--{repository.replace('/', '--')}"
        (directory / "refs").mkdir(parents=True, exist_ok=True)
        (directory / "refs" / "main").write_text(commit)
        snapshot = write_model_directory(directory / "snapshots" / commit, **configs)
        return snapshot / "model.safetensors"

    return write_snapshot


def test_default_weights_use_pinned_commit_instead_of_main(add_snapshot):
    repository, commit = ARCHITECTURES["resnet18"].default_weights.split("@")
    pinned, _ = add_snapshot(repository, commit), add_snapshot(repository, COMMIT)
    source = find_weights(ModelOptions("resnet18"))
    assert (source.file, source.scaling) == (pinned, IMAGENET)


@pytest.mark.parametrize(
    "text",
    [
        "owner/model",
        f"owner/model@{COMMIT}",
        "hf-hub:owner/model",
        "https://huggingface.co/owner/model/",
    ],
)
def test_cached_repository_needs_no_request(text, add_snapshot, monkeypatch):
    file = add_snapshot("owner/model", COMMIT, config=TIMM)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", None)
    source = resolve_weights(text)
    assert (source.file, source.labels) == (file, ("Mass", "Edema"))
    assert source.scaling == Scaling((0.4,), (0.2,))


def test_offline_cache_miss_error_names_the_fix():
    message = r"owner/model/tree/main.*model\.weights=DIRECTORY"
    with pytest.raises(InputError, match=message) as caught:
        resolve_weights("owner/model")
    assert isinstance(caught.value.__cause__, LocalEntryNotFoundError)


def test_missing_config_is_distinguished_from_failed_download(add_snapshot, monkeypatch):
    class ProxyError(Exception):
        """Is not an OSError, like httpx's ProxyError, which huggingface_hub propagates."""

    def raise_error(*_, **__):
        raise error

    add_snapshot("owner/model", COMMIT)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raise_error)
    error = ProxyError()
    with pytest.raises(InputError, match=r"config\.json could not be fetched.*ProxyError"):
        resolve_weights("owner/model")
    error = RemoteEntryNotFoundError("", response=MagicMock())
    assert resolve_weights("owner/model").scaling is None
    with pytest.raises(InputError, match=r"has no model\.safetensors"):
        resolve_weights("owner/other")


@pytest.mark.parametrize(
    ("preprocessor", "scaling"),
    [
        ({"image_mean": [0.53] * 3, "image_std": [0.26] * 3}, Scaling((0.53,), (0.26,))),
        ({"do_normalize": False}, Scaling((0,), (1,))),
        ({"do_rescale": False, "image_mean": 51, "image_std": 102}, Scaling((0.2,), (0.4,))),
    ],
)
def test_transformers_directory_provides_scaling_and_labels(preprocessor, scaling, tmp_path):
    config = DINOV2 | {"id2label": {str(n): f"label {n}" for n in sorted(range(11), key=str)}}
    directory = write_model_directory(
        tmp_path / "model", config=config, preprocessor_config=preprocessor
    )
    for path in (directory, directory / "model.safetensors"):
        source = resolve_weights(path, "dinov2_base")
        assert source.scaling == scaling and source.labels[-1] == "label 10"


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (DINOV2, "--config.model.name=dinov2_base"),
        (DINOV2 | {"num_attention_heads": 8}, "does not have: dinov2, 768 wide, 8 heads"),
        # It has the same tensors as efficientnet_b4, but different padding.
        ({"architecture": "tf_efficientnet_b4"}, "does not have: tf_efficientnet_b4"),
        (TIMM | {"global_pool": "max"}, "does not have: resnet18 with .*max"),
        (TIMM | {"model_args": {"act_layer": "gelu"}}, "does not have: resnet18 with .*gelu"),
        ({"model_type": "resnet"}, "does not have: transformers' resnet"),
        (TIMM | {"pretrained_cfg": {"mean": [0.5]}}, "not in timm's or transformers' format"),
        ({"train": {}, "inference": {}}, r"train\.start_from"),
    ],
)
def test_config_of_another_architecture_is_rejected(config, message, tmp_path):
    with pytest.raises(InputError, match=message):
        resolve_weights(write_model_directory(tmp_path / "model", config=config))


@pytest.mark.parametrize(
    ("name", "message"),
    [("a.pth", "pickle.*save_model"), ("a.safetensors", "is not a file"), (".", "0 safetensors")],
)
def test_unreadable_weights_path_error_names_the_fix(name, message, tmp_path):
    with pytest.raises(InputError, match=message):
        resolve_weights(tmp_path / name)
