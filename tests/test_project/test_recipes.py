"""The options that the recipes in configs/ are made of."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from framework import load_config, train
from framework.config.schema import ConvNetArgs
from framework.engine.optim import build_optimizers, scale_lr
from framework.host.errors import InputError
from framework.inference.evaluate import evaluate
from framework.inference.load import InferenceRequest
from framework.models.build import ConvNet
from framework.tasks.builtin import Classification, over_views
from support import (
    HALT,
    ROOT,
    assert_same_run,
    config_of,
    fake_cifar,
    halted,
    logged,
    quick_config,
    read_json,
    run,
    two_ranks,
)

TTA = "task.args.tta=mirror_shift"
CONVNET = "model.name=convnet", "model.args.widths=[8, 8]"


def convnet(**args):
    return ConvNet(3, 10, ConvNetArgs(**{"widths": [8, 16], **args}))


def optimizers_of(model, *overrides):
    settings = config_of(*(f"training.optimizer.{one}" for one in overrides)).training.optimizer
    return build_optimizers(settings, model, None)


@pytest.mark.full_after_first
@pytest.mark.parametrize("name", ["sprint", "94", "96"])
def test_a_recipe_learns(name):
    fake_cifar("data", per_file=40)
    path = ROOT / "configs" / f"cifar10-{name}.yaml"
    blocks = len(load_config(path).model.args["widths"])
    small = f"model.args.widths={[8] * blocks}", "training.batch_size=48", "training.epochs=3"
    here = "data.mirrors=[]", "training.precision=fp32", "run.device=cpu", "run.threads=1"
    summary = train(load_config(path, *small, *here, "run.log_every_steps=1", "run.compile=false"))
    losses = logged(summary, "train/loss")
    assert min(losses[-3:]) < losses[0]
    assert not summary["skipped_steps"]
    assert ("test/tta_accuracy" in summary["metrics"]) == (name != "sprint")


def test_the_gpu_recipes_have_only_full_batches():
    for name in "cifar10-94", "cifar10-96":
        config = load_config(name)
        assert round(50_000 * (1 - config.data.val_fraction)) % config.training.batch_size == 0


def test_the_usual_net_keeps_the_names_that_checkpoints_hold():
    layers = {name.rpartition(".")[0] for name in convnet(widths=[8]).state_dict()}
    assert layers == {"whiten", "blocks.0.0", "blocks.0.2", "blocks.0.4", "blocks.0.5", "head"}


def test_a_deep_block_adds_to_what_its_first_convolution_gave():
    block, inputs = convnet(depths=[3, 1]).blocks[0].eval(), torch.randn(2, 24, 8, 8)
    convolutions = [layer for layer in block.modules() if isinstance(layer, nn.Conv2d)]
    nn.init.zeros_(convolutions[2].weight)
    assert len(convolutions) == 3
    assert torch.equal(block(inputs), F.gelu(block[:4](inputs)))


@pytest.mark.parametrize("size", [(7, 7), (15, 21), (7, 8), (31, 31)])
def test_a_pool_gets_what_a_whole_convolution_would_give_it(size):
    block, inputs = convnet().blocks[1], torch.randn(2, 8, *size)
    nn.init.normal_(block[0].weight, std=0.1)
    whole = F.max_pool2d(F.conv2d(inputs, block[0].weight, padding=1), 2)
    torch.testing.assert_close(block[:2](inputs), whole)


def test_whitening_keeps_the_strongest_directions():
    model, images = (
        convnet(directions=4),
        torch.randn(64, 3, 8, 8) * torch.tensor([0.1, 3, 0.1]).view(3, 1, 1),
    )
    model.fit_whitening(images)
    weights, outputs = model.whiten.weight, model.whiten(images)[:, :4].transpose(0, 1).flatten(1)
    assert weights[:, 1].norm() > 100 * weights[:, ::2].norm()
    torch.testing.assert_close(outputs @ outputs.T / outputs.shape[1], torch.eye(4), atol=1e-3, rtol=0)


@pytest.mark.full_after_first
@pytest.mark.parametrize("args", [{}, {"directions": 5, "depths": [1, 3]}])
def test_a_net_has_its_size_and_compiles_whole(args):
    model, images = convnet(**args).eval(), torch.randn(2, 3, 32, 32)
    assert model.blocks(model.whiten(images)).shape == (2, 16, 7, 7)
    assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(images), model(images))


def test_a_compiled_net_finds_its_maxima_by_their_places_and_not_by_their_values():
    model, images, calls = convnet(), torch.randn(2, 3, 32, 32), set()

    def backend(graph, _):
        calls.update(node.target for node in graph.graph.nodes)
        return graph

    outputs = torch.compile(model, backend=backend, fullgraph=True)(images), model(images)
    torch.testing.assert_close(
        *(torch.autograd.grad(one.sum(), model.blocks[0][0].weight) for one in outputs)
    )
    assert calls & {"max", "amax"} == {"max"}


def test_biases_learn_faster_and_decay_no_faster():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.LayerNorm(2))
    (sgd,) = optimizers_of(model, "lr=0.1", "weight_decay=0.5", "bias_lr_factor=8").values()
    for parameter in model.parameters():
        nn.init.ones_(parameter).grad = torch.ones_like(parameter)
    sgd.step()
    after = {name: one.flatten()[0].item() for name, one in model.named_parameters()}
    assert after == pytest.approx({name: 0.15 if name in ("1.bias", "2.bias") else 0.85 for name in after})
    scale_lr([sgd], set(model[:2].parameters()), 0.5)
    assert [group["lr"] for group in sgd.param_groups] == [0.1, 0.8, 0.05, 0.4]


def test_the_94_recipe_takes_the_published_steps():
    """airbench94_muon.py sums the loss of 2,000 images, and divides its logits by 256."""
    config = load_config("cifar10-94")
    model = ConvNet(3, 10, ConvNetArgs(**config.model.args))
    head, biases = build_optimizers(config.training.optimizer, model, None)["sgd"].param_groups
    assert head["nesterov"]
    assert len(biases["params"]) == 6
    assert head["lr"] * model.logit_scale**2 == pytest.approx(0.67 * 2000 / 256**2, rel=0.01)
    assert biases["lr"] == pytest.approx(0.053 * 2000, rel=0.01)
    assert [one["lr"] * one["weight_decay"] for one in (head, biases)] == pytest.approx([0.004] * 2, rel=0.01)


def test_views_are_mirrors_and_diagonal_shifts():
    def one_pixel(images):
        return images[:, :, 1, 1]

    # A channel for each place, so the answer shows where the pixel came from.
    images = torch.eye(25).view(1, 25, 5, 5)
    mirror = {(1, 1): 1 / 2, (1, 3): 1 / 2}
    shifts = {(1, 1): 1 / 4, (1, 3): 1 / 4, **dict.fromkeys([(0, 0), (0, 2), (2, 2), (2, 4)], 1 / 8)}
    for tta, weights in ("mirror", mirror), ("mirror_shift", shifts):
        found = over_views(one_pixel, images, one_pixel(images), tta)[0].tolist()
        assert {divmod(place, 5): weight for place, weight in enumerate(found) if weight} == weights


def test_views_can_change_an_answer_and_are_never_trained_on():
    task, batch = Classification({"tta": "mirror"}, []), (torch.zeros(1, 2, 2, 2), torch.tensor([1]))
    batch[0][0, 0, 0, 0], batch[0][0, 1, 0, 1] = 1, 3
    model = nn.Identity()
    model.forward = lambda images: images[:, :, 0, 0]
    assert "tta_accuracy" not in task.loss(model, batch)
    task.current_split = "test"
    result = task.loss(model, batch)
    assert not result["accuracy"].item()
    assert result["tta_accuracy"].item()


def test_views_add_one_figure_and_change_no_other(capsys):
    plain, viewed = run(), run(TTA, "run.dir=out")
    figure = viewed["metrics"].pop("test/tta_accuracy")
    assert viewed["metrics"] == plain["metrics"]
    assert viewed["weights_sha256"] == plain["weights_sha256"]
    # A mirrored digit is another shape.
    assert figure < plain["metrics"]["test/accuracy"]
    assert f"test/tta_accuracy {figure:.4f}" in capsys.readouterr().out
    assert evaluate(InferenceRequest("out")).metrics["test/tta_accuracy"] == figure


@pytest.mark.full
def test_two_ranks_score_the_views_as_one_does():
    settings = TTA, "task.args.tta_on_val=true", "training.monitor=val/tta_accuracy"
    alone = run(*settings)
    two_ranks("-m", "framework", "train", quick_config(), *settings, "run.dir=two")
    together = read_json("two/summary.json")
    assert len(logged(alone, "val/tta_accuracy")) == 2
    for name in "val/tta_accuracy", "test/tta_accuracy":
        assert together["metrics"][name] == pytest.approx(alone["metrics"][name])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ((*CONVNET, "model.args.depths=[2]"), "one for each of the 2 widths"),
        ((*CONVNET, "model.args.widths=[8, 8, 8]"), "8 x 8 pixels allow 2"),
        ((*CONVNET, "model.args.directions=5"), "a patch of 1 channel"),
        (("task.args.tta_on_val=true",), "needs task.args.tta"),
        (("training.optimizer={name: muon, args: {other: sdg}}",), "Choose from: adamw, sgd"),
        ((*CONVNET, "training.optimizer={name: lbfgs, bias_lr_factor: 2}"), "which LBFGS lacks"),
    ],
)
def test_a_wrong_setting_is_named(overrides, message):
    with pytest.raises(InputError, match=message):
        run(*overrides)


def test_views_need_images():
    with pytest.raises(InputError, match=r"needs images .* but a sample is \[4\]"):
        Classification({"tta": "mirror"}, []).loss(nn.Linear(4, 2), (torch.zeros(1, 4), torch.tensor([0])))


def test_a_run_with_every_option_resumes_exactly():
    optimizer = "training.optimizer={name: muon, bias_lr_factor: 8, args: {other: sgd, other_lr: 0.05}}"
    settings = *CONVNET, "model.args.depths=[3, 1]", TTA, optimizer, "data.limit=300"
    halted("step 2 SIGINT", *settings)
    assert_same_run(run(HALT, "run.dir=out", *settings), run(HALT, *settings))
