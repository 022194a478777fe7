import os
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from framework.host.errors import SettingError
from framework.models.weights import load_stored, read_weights, warn_of_skipped, without_wrappers
from support import write


class Versioned(nn.ModuleDict):
    """Like torchvision's MNASNet, it needs the version that it was saved with."""

    _version = 7

    def _load_from_state_dict(self, weights, prefix, metadata, *rest):
        self.version_seen = metadata["version"]
        super()._load_from_state_dict(weights, prefix, metadata, *rest)


def net(classes=3):
    return Versioned(
        {"body": nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5)), "head": nn.Linear(5, classes)}
    )


def inside(model, *names):
    for name in reversed(names):
        model = nn.ModuleDict({name: model})
    return model


def saved(value, name="权重.pt", **options):
    with Path(name).open("wb") as file:
        torch.save(value, file, **options)
    return Path(name)


def same(one, other):
    pairs = zip(one.state_dict().values(), other.state_dict().values(), strict=True)
    return all(torch.equal(*pair) for pair in pairs)


def load_weights(model, path):
    warn_of_skipped(model, load_stored(model, read_weights(path)))


def refusal(path, model=None):
    with pytest.raises(SettingError) as caught:
        load_weights(model or net(), Path(path))
    assert caught.value.key == "model.weights"
    return caught.value.problem


@pytest.mark.parametrize("holder", [None, "model", "state_dict", "model_state_dict"])
@pytest.mark.parametrize("wrappers", ["", "module", "_orig_mod module", "module model _orig_mod"])
def test_wrapped_weights_load_with_their_versions(holder, wrappers, caplog):
    trained, model = net(), net()
    trained._version = 6
    trained["body"] = inside(trained["body"], "_orig_mod")
    weights = inside(trained, *wrappers.split()).state_dict()
    load_weights(model, saved({holder: weights, "epoch": 3} if holder else weights))
    assert same(model, trained)
    assert model.version_seen == 6
    assert caplog.messages == []


def test_lightning_may_hold_more_than_the_model(caplog):
    trained, model = net(), net()
    whole = nn.ModuleDict({"loss": nn.CrossEntropyLoss(torch.ones(3)), "net": trained, "ema": net()})
    load_weights(model, saved({"state_dict": whole.state_dict()}))
    assert same(model, trained)
    assert "10 not in the model (loss.weight, ema.body.0.weight, ema.body.0.bias, ...)" in caplog.text


@pytest.mark.parametrize("wrappers", [(), ("module",), ("_orig_mod", "module")])
def test_a_child_may_really_be_called_module(wrappers):
    trained, model = (nn.ModuleDict({"module": inside(net(), "fc"), "fc": net()}) for _ in range(2))
    model.load_state_dict(without_wrappers(inside(trained, *wrappers).state_dict(), model))
    assert same(model, trained)


def test_renaming_adds_wrappers_too_and_keeps_unknown_names():
    weights = {**nn.Linear(2, 2).state_dict(), "module.extra": 1}
    renamed = without_wrappers(weights, nn.DataParallel(nn.Linear(2, 2)))
    assert list(renamed) == ["module.weight", "module.bias", "module.extra"]


def test_a_new_head_is_left_out_with_one_line(caplog):
    trained, model = net(), net(classes=8)
    model["extra"] = nn.PReLU()
    load_weights(model, saved(trained.state_dict()))
    assert same(model["body"], trained["body"])
    assert caplog.messages == [
        "model.weights: loaded 7 tensors, and left out 2 of another shape (head.weight, head.bias); "
        "1 not in the file (extra.weight)."
    ]


def test_lazy_layers_take_their_shape_from_the_file():
    trained, model = nn.Linear(4, 2), nn.LazyLinear(2)
    load_weights(model, saved(trained.state_dict()))
    assert same(model, trained)


def test_weights_that_match_no_parameter_are_an_error():
    # The count of batches fits, but is no parameter.
    other = inside(nn.Sequential(nn.Linear(2, 9), nn.BatchNorm1d(9)), "body")
    shown = "It has body.0.weight [9, 2], and the model has body.0.weight [5, 4]"
    assert shown in refusal(saved(other.state_dict()))
    assert "no parameter fits" in refusal(saved(net().state_dict()), nn.Linear(5, 3))


class Trap:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_code_is_refused_and_does_not_run(zipped):
    path = saved({"model": net().state_dict(), "args": Trap()}, _use_new_zipfile_serialization=zipped)
    problem = refusal(path)
    why = "holds code" if zipped or torch.__version__ < "2.16" else "format of torch before 1.6"
    assert why in problem
    assert "model.state_dict()" in problem
    assert not Path("ran").exists()


def test_bad_files_say_what_is_wrong():
    whole = saved(net().state_dict()).read_bytes()
    Path("cut.pt").write_bytes(whole[: len(whole) // 2])
    assert "cut short" in refusal("cut.pt")
    assert "not a file of weights" in refusal(write("page.pt", "<html>Not found</html>"))
    assert "is empty" in refusal(write("empty.pt"))
    assert "is a folder" in refusal(".")
    assert "can't be read (No such file" in refusal("missing.pt")
    assert "no named tensors" in refusal(saved([torch.ones(1)]))
    assert "no named tensors" in refusal(saved({"other": net().state_dict()}))
    assert "holds code" in refusal(saved(nn.Linear(1, 1)))


def test_safetensors_load(caplog):
    save = pytest.importorskip("safetensors.torch").save
    trained, model = net(), net()
    data = save(inside(trained, "module").state_dict())
    # A tied layer is stored once.
    trained["tied"], model["tied"] = trained["head"], model["head"]
    Path("权重.safetensors").write_bytes(data)
    load_weights(model, Path("权重.safetensors"))
    assert same(model, trained)
    assert caplog.messages == []
    Path("cut.safetensors").write_bytes(data[:-9])
    assert "cut short" in refusal("cut.safetensors")


def test_safetensors_may_not_be_installed(monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    monkeypatch.setitem(sys.modules, "safetensors.torch", None)
    assert "pip install safetensors" in refusal(write("a.safetensors", "any"))
