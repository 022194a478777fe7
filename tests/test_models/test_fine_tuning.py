"""Pretrained weights, and a backbone that is frozen or slowed. Nothing here leaves this machine."""

import hashlib
import io
import socket
import sys
import threading
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
import torchvision
from safetensors.torch import save_file
from torch import nn

from framework import make_loader
from framework.config.schema import ModelConfig
from framework.data.dataset import Examples
from framework.host.errors import InputError
from framework.host.files import retry_if_locked
from framework.models import pretrained
from framework.models.build import build_model
from framework.models.pretrained import input_format
from framework.models.weights import head_of
from support import HALT, assert_same_run, checkpoint, config_of, halt, halted, logged, run, write

SMALL = "shufflenet_v2_x0_5"
BRIEF = "data.image_size=16", "data.val_fraction=0", "training.max_steps=3", "training.batch_size=50"
PHOTOS = """
    import torch

    def few():
        samples = torch.utils.data.TensorDataset(torch.randn(10, 3, 16, 16), torch.arange(10))
        return {"train": samples, "val": samples}
"""


@pytest.fixture(autouse=True)
def _no_hub(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(socket, "getaddrinfo", partial(only_here, socket.getaddrinfo))


def only_here(look_up, host, *rest, **named):
    assert host == "127.0.0.1"
    return look_up(host, *rest, **named)


@pytest.fixture
def host():
    """The address of the folder `served`."""
    Path("served").mkdir()
    handler = partial(SimpleHTTPRequestHandler, directory=str(Path("served").resolve()))
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def publish(weights):
    buffer = io.BytesIO()
    torch.save(weights, buffer)
    path = Path("served", f"net-{hashlib.sha256(buffer.getvalue()).hexdigest()[:8]}.pth")
    path.write_bytes(buffer.getvalue())
    return path


def trained(model):
    """With no tensor as a new model would have it."""
    for tensor in model.state_dict().values():
        tensor += torch.rand(tensor.shape) / 50 if tensor.is_floating_point() else 1
    return model.eval()


@pytest.fixture
def published(host, monkeypatch):
    weights = trained(torchvision.models.get_model(SMALL)).state_dict()
    entry = torchvision.models.get_model_weights(SMALL).DEFAULT
    monkeypatch.setattr(entry.value, "url", f"{host}/{publish(weights).name}")
    return weights


@pytest.fixture
def timm_at(host, monkeypatch):
    """Has timm fetch a model's weights from our server."""
    timm = pytest.importorskip("timm")

    def serve(name):
        model = trained(timm.create_model(name))
        card = replace(
            timm.get_pretrained_cfg(name), hf_hub_id=None, url=f"{host}/{publish(model.state_dict()).name}"
        )
        for key in name, f"{name}.{card.tag}":
            monkeypatch.setitem(timm.models._registry._model_pretrained_cfgs, key, card)
        return model.state_dict()

    return serve


def built(shape, fresh=True, **settings):
    samples = [(torch.randn(shape), label) for label in range(10)]
    return build_model(ModelConfig(**settings), Examples({"train": samples}, None, seed=0), fresh=fresh)


def differing(ours, theirs):
    return [name for name in ours if not torch.equal(ours[name], theirs[name])]


@pytest.mark.windows
def test_a_frozen_backbone_stays_as_published_and_a_resume_downloads_nothing(published, capsys, caplog):
    write("photos.py", PHOTOS)
    settings = (
        f"model={{name: {SMALL}, pretrained: true, freeze_backbone: true}}",
        "data.source=photos.py:few",
    )
    settings += ("training.optimizer.weight_decay=0.1",)
    halt()
    whole = run(HALT, *settings)
    assert "pretrained; all but fc is frozen" in capsys.readouterr().out
    assert "less the mean [0.485, 0.456, 0.406]" in caplog.text
    weights = checkpoint(whole)["model"]
    assert differing(weights, published) == ["fc.weight", "fc.bias"]
    assert len(weights["fc.bias"]) == 10
    halted("step 2 crash", *settings)
    for file in *Path().glob("served/*"), *Path().glob("torch/hub/checkpoints/*"):
        file.unlink()
    assert_same_run(run(HALT, "run.dir=out", *settings), whole)


@pytest.mark.full
def test_frozen_batch_norm_keeps_its_statistics_while_its_weights_train(published):
    write("photos.py", PHOTOS)
    model = f"model={{name: {SMALL}, pretrained: true, freeze_batch_norm: true}}"
    settings = model, "data.source=photos.py:few", "training.optimizer={name: adamw, lr: 1e-4}"
    halt()
    whole = run(HALT, *settings)
    changed = differing(checkpoint(whole)["model"], published)
    assert {name.rpartition(".")[2] for name in changed} == {"weight", "bias"}
    assert {"conv5.0.weight", "conv5.1.weight"} <= set(changed)
    halted("step 2 crash", *settings)
    assert_same_run(run(HALT, "run.dir=out", *settings), whole)


def test_the_models_own_format_reaches_the_data_with_no_download():
    own = input_format(ModelConfig(name="resnet50", pretrained="ResNet50_Weights.IMAGENET1K_V1"))
    assert own == ((224, 224), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), 0.875, "bilinear", "center")
    assert input_format(ModelConfig(name="resnet50", pretrained=True)).crop_share == 224 / 232
    assert input_format(ModelConfig(name="resnet50", weights="ours.pt")) is None
    config = config_of("model.name=resnet18", "model.pretrained=true", "training.batch_size=2")
    images, _ = next(iter(make_loader(config, "test")))
    assert images.shape == (2, 3, 224, 224)
    assert images.amin((0, 2, 3)).tolist() == pytest.approx([-0.485 / 0.229, -0.456 / 0.224, -0.406 / 0.225])


def test_a_download_that_fails_or_is_damaged_gives_the_fix(published):
    (file,) = Path("served").iterdir()
    attempt = partial(built, (3, 16, 16), name=SMALL, pretrained=True)
    file.write_bytes(b"<html>Log in to the hotel's network")
    with pytest.raises(
        InputError,
        match=r"could not be downloaded \(invalid hash.*Check the network.*name it in model\.weights",
    ):
        attempt()
    # The server's thread may not have closed it yet.
    retry_if_locked(file.unlink)
    with pytest.raises(
        InputError, match=r"127\.0\.0\.1.*could not be downloaded \(HTTP Error 404.*the address"
    ):
        attempt()
    assert not any(Path("torch/hub/checkpoints").iterdir())
    write(f"torch/hub/checkpoints/{file.name}", "PK")
    with pytest.raises(InputError, match=rf"{file.name}, which is cut short.*weights. Delete it"):
        attempt()


def test_a_cache_that_cannot_be_written_is_not_blamed_on_the_network(published):
    write("torch/hub/checkpoints", "a file, where a folder should be")
    with pytest.raises(InputError, match=r"checkpoints.*TORCH_HOME at a writable folder") as refusal:
        built((3, 16, 16), name=SMALL, pretrained=True)
    assert "Check the network" not in str(refusal.value)


@pytest.mark.parametrize(
    ("failure", "words"),
    [
        ("refused", "Check the network"),
        ("no such file", r"404.*Check that the address"),
        ("offline", "Unset HF_HUB_OFFLINE"),
        ("damaged", r"could not be loaded \(SafetensorError"),
        ("unfit client", r"timm 1\S+ can't use huggingface_hub \d.*pip install --upgrade timm"),
        ("no client", "huggingface_hub can't be imported"),
    ],
)
def test_a_failure_at_the_hub_blames_the_network_only_if_it_is_at_fault(failure, words, host, monkeypatch):
    hub, client = pytest.importorskip("timm.models._hub"), pytest.importorskip("huggingface_hub")
    # The client waits between attempts, and would ask the real Hub what to put in its telemetry.
    monkeypatch.setattr("time.sleep", lambda _: None)
    monkeypatch.setattr(client.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(client.constants, "HF_HUB_CACHE", str(Path("hub").resolve()))
    monkeypatch.setattr(client.constants, "HF_HUB_OFFLINE", failure == "offline")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        place = f"http://127.0.0.1:{deaf.getsockname()[1]}" if failure == "refused" else host
        monkeypatch.setattr(hub, "hf_hub_download", partial(hub.hf_hub_download, endpoint=place, token=False))
        if failure == "damaged":
            monkeypatch.setattr(hub, "hf_hub_download", lambda **_: write("model.safetensors", "cut short"))
        # What timm notes when any of its imports from the client fails.
        monkeypatch.setattr(hub, "_has_hf_hub", "client" not in failure)
        if failure == "no client":
            monkeypatch.setitem(sys.modules, "huggingface_hub", None)
        with pytest.raises(InputError, match=words) as refusal:
            built((3, 32, 32), name="timm/test_resnet")
    assert ("Check the network" in str(refusal.value)) == (failure == "refused")


def test_a_file_stands_in_for_the_download_and_grey_images_look_like_rgb(caplog):
    theirs = trained(torchvision.models.get_model(SMALL))
    torch.save(theirs.state_dict(), "net.pth")
    ours, grey = built((1, 16, 16), name=SMALL, pretrained=True, weights="net.pth"), torch.randn(2, 1, 16, 16)
    ours.fc = theirs.fc
    assert torch.allclose(ours.eval()(grey), theirs(grey.repeat(1, 3, 1, 1)), atol=1e-4)
    assert "model.pretrained" not in caplog.text
    assert built((3, 16, 16), name=SMALL, weights="net.pth").conv1[0].stride == (1, 1)
    assert "set model.pretrained: true" in caplog.text
    with pytest.raises(InputError, match="of the backbone's tensors, such as"):
        built((3, 16, 16), name="shufflenet_v2_x1_0", pretrained=True, weights="net.pth")


def test_torchvisions_old_names_and_other_sizes_are_adapted():
    def vit(size):
        return torchvision.models.VisionTransformer(size, 8, 1, 1, 8, 8)

    tensors, model = {**vit(32).state_dict(), "features.denselayer1.norm.2.bias": torch.ones(1)}, vit(48)
    pretrained._adapt_tensors(tensors, model, "conv_proj.weight")
    assert model.load_state_dict(tensors, strict=False) == ([], ["features.denselayer1.norm2.bias"])
    with pytest.raises(
        InputError, match=r"30 x 30 pixels \(Input shape indivisible.*image_size: \[224, 224\]"
    ):
        built((3, 30, 30), name="vit_b_32", pretrained=True)


@pytest.mark.full
def test_timm_is_pretrained_by_default_and_fits_a_transformer_to_another_size(timm_at):
    theirs = timm_at("test_vit")
    assert input_format(ModelConfig(name="timm/test_vit")) == (
        (160, 160),
        (0.5,) * 3,
        (0.5,) * 3,
        0.95,
        "bicubic",
        "center",
    )
    save_file(theirs, "vit.safetensors")
    from_file = built((3, 32, 48), name="timm/test_vit", weights="vit.safetensors")
    assert not Path("torch").exists()
    downloaded = built((3, 32, 48), name="timm/test_vit")
    assert differing(downloaded.state_dict(), theirs) == ["pos_embed", "head.weight", "head.bias"]
    assert set(differing(downloaded.state_dict(), from_file.state_dict())) <= {"head.weight", "head.bias"}
    assert "norm.weight" in differing(
        built((3, 32, 48), name="timm/test_vit", pretrained=False).state_dict(), theirs
    )


def test_timm_trains_from_a_file_and_needs_no_server_once_there_is_a_checkpoint(timm_at):
    theirs = timm_at("test_resnet")
    next(Path("served").iterdir()).rename("net.pth")
    with pytest.raises(InputError, match=r"model\.name is timm/test_resnet, and needs the weights at.*404"):
        run("model.name=timm/test_resnet", *BRIEF)
    summary = run(
        "model.name=timm/test_resnet", "model.weights=net.pth", "model.freeze_backbone=true", *BRIEF
    )
    assert (
        summary["data"]["preprocessing"]["interpolation"]
        == input_format(ModelConfig(name="timm/test_resnet")).interpolation
    )
    assert differing(checkpoint(summary)["model"], theirs) == ["fc.weight", "fc.bias"]
    built((3, 16, 16), name="timm/test_resnet", fresh=False).load_state_dict(checkpoint(summary)["model"])


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("{name: timm/resnet81}", "Did you mean timm/resnet"),
        ("{name: timm/resnet18.a1_in1}", r"Did you mean timm/resnet18\.a1_in1k"),
        ("{name: resnet18.a1_in1k}", r"write timm/resnet18\.a1_in1k"),
        ("{name: timm/resnet18, pretrained: a1_in1k}", r"put the tag in model\.name: timm/resnet18\.a1_in1k"),
        ("{name: timm/test_resnet, args: {width: 3}}", r"model\.args does not fit timm/test_resnet"),
        ("{name: resnet18, pretrained: IMAGENET1K_V2}", "Did you mean IMAGENET1K_V1"),
        ("{name: resnet18, pretrained: best.pt}", r"A file goes in model\.weights"),
        ("{name: resnet18, pretrained: no}", "Write true, false"),
        ("{name: resnet18, args: {weights: DEFAULT}}", r'set model\.pretrained to "DEFAULT"'),
        ("{name: timm/resnet18, args: {pretrained: true}}", r"set model\.pretrained to true"),
        ("{pretrained: true}", "mlp has no published weights"),
        ("{name: 'torch.nn:Identity', pretrained: true}", "load them in your callable"),
        (
            "{freeze_backbone: true, head: fc}",
            "names fc, which is no layer with parameters. The model has: 1, 3",
        ),
    ],
)
def test_wrong_settings_name_the_fix(settings, words):
    if "timm/" in settings:
        pytest.importorskip("timm")
    with pytest.raises(InputError, match=words):
        run(f"model={settings}", *BRIEF)


def test_timm_may_not_be_installed(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(InputError, match="pip install timm"):
        run("model.name=timm/resnet18")


def test_a_users_head_is_found_by_its_name_or_place_but_never_guessed():
    def head(layers, kind=nn.ModuleDict, **settings):
        return head_of(kind({name: nn.Linear(1, 1) for name in layers}), ModelConfig(name="a:b", **settings))

    assert head(["classifier", "encoder"]) == ["classifier"]
    assert head("ab", lambda layers: nn.Sequential(*layers.values(), nn.Sigmoid())) == ["1"]
    assert head(["out", "encoder"], head="out") == ["out"]
    with pytest.raises(InputError, match=r"model\.head is needed.*The model has: out, encoder"):
        head(["out", "encoder"])


@pytest.mark.full_after_first
@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "adagrad", "muon"])
def test_the_backbone_moves_by_its_share_of_a_step(optimizer):
    def weights(*more):
        settings = f"training.optimizer={{name: {optimizer}, lr: 0.02}}", "training.max_steps=1"
        return checkpoint(run(*settings, *more))["model"]

    frozen, usual, slow = map(
        weights, ("model.freeze_backbone=true", "seed=0", "model.backbone_lr_factor=0.25")
    )
    assert differing(slow, usual) == differing(frozen, usual) == ["1.weight", "1.bias"]
    for name in "1.weight", "1.bias":
        assert torch.allclose((slow[name] - frozen[name]) * 4, usual[name] - frozen[name], atol=1e-6)


def test_the_lower_rate_follows_the_schedule_through_a_resume():
    settings = (
        "model.backbone_lr_factor=0.1",
        "training.schedule.name=cosine",
        "training.optimizer.momentum=0.9",
    )
    halt()
    whole = run(HALT, *settings)
    rates = [group["lr"] for group in checkpoint(whole)["optimizers"]["sgd"]["param_groups"]]
    assert rates == pytest.approx([logged(whole, "train/lr")[-1], logged(whole, "train/lr")[-1] / 10])
    halted("step 17 crash", *settings)
    assert_same_run(run(HALT, "run.dir=out", *settings), whole)
    with pytest.raises(InputError, match="which LBFGS lacks"):
        run("model.backbone_lr_factor=0.1", "training.optimizer.name=lbfgs")


@pytest.mark.full
def test_timm_builds_the_same_model_with_and_without_its_download(timm_at):
    timm_at("fbnetc_100")
    fresh, again = (built((3, 32, 32), one, name="timm/fbnetc_100") for one in (True, False))
    assert fresh.bn1.eps == again.bn1.eps


def test_a_whole_download_that_cannot_be_read_safely_is_not_to_be_fetched_again(host, monkeypatch):
    entry = torchvision.models.get_model_weights(SMALL).DEFAULT
    monkeypatch.setattr(entry.value, "url", f"{host}/{publish(nn.Linear(1, 1)).name}")
    with pytest.raises(InputError, match="Name newer weights"):
        built((3, 16, 16), name=SMALL, pretrained=True)
