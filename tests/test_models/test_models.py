import pytest
import torch

from framework import load_config, train
from framework.config.schema import ModelConfig
from framework.data.dataset import Examples
from framework.models.build import build_model
from support import fake_cifar, run


def fitted(name, inputs):
    samples = [(one, n % 7) for n, one in enumerate(inputs)]
    return build_model(ModelConfig(name=name), Examples({"train": samples}, None, seed=0))


def built(name, shape):
    return fitted(name, torch.randn(14, *shape, generator=torch.Generator().manual_seed(0)))


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("mlp", (5,)),
        ("convnet", (3, 32, 32)),
        ("convnet", (1, 28, 20)),
        ("resnet18", (1, 8, 8)),
        ("ResNet18", (1, 96, 96)),
        ("mobilenet_v3_small", (3, 32, 32)),
        ("densenet121", (3, 32, 32)),
        ("googlenet", (3, 32, 32)),
        ("convnext_tiny", (1, 32, 32)),
    ],
)
def test_built_in_models_fit_the_data(name, shape):
    assert built(name, shape)(torch.randn(2, *shape)).shape == (2, 7)


def test_only_small_images_get_the_cifar_stem():
    small, large = built("resnet18", (3, 32, 32)), built("resnet18", (3, 224, 224))
    assert small.conv1.kernel_size == (3, 3)
    assert small.conv1.stride == (1, 1)
    assert type(small.maxpool) is torch.nn.Identity
    assert large.conv1.kernel_size == (7, 7)
    assert type(large.maxpool) is torch.nn.MaxPool2d


def test_the_first_layer_whitens_and_is_frozen():
    images = torch.randn(64, 3, 32, 32, generator=torch.Generator().manual_seed(0)).cumsum(3)
    model = fitted("convnet", images)
    features = model.whiten(images)[:, :12].transpose(0, 1).flatten(1)
    assert torch.allclose(features @ features.T / features.shape[1], torch.eye(12), atol=0.01)
    assert not features.requires_grad


@pytest.mark.full
def test_the_shipped_cifar_recipe_learns():
    fake_cifar("data", per_file=60)
    small = "data.mirrors=[]", "data.cache_dir=cache", "model.args.widths=[24, 24]", "training.batch_size=32"
    assert train(load_config("config", *small, "run.processes=1"))["metrics"]["test/accuracy"] > 0.5


def test_cifar_100_trains_the_default_model():
    fake_cifar("data", classes=100)
    summary = run("data.source=cifar100", "model.name=resnet18", "training.max_steps=1")
    assert summary["parameters"] == 11_220_132
    assert summary["metrics"]["test/count"] == 20
