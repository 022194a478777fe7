"""crosstrain export"""

import io
import json
import re
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import safetensors
import safetensors.torch
import torch
from torch import nn

from framework.inference import export
from framework.runs.provenance import InputSpec
from support import GAN, ROOT, checkpoint, contents, own, read_json, write
from using import awkward_photos, command, houses, on_houses, on_photos, photos, predicted, refusal, trained

MODELS = """
    import torch
    from torch import nn

    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.head = nn.Embedding(3, 4), nn.Linear(4, 3, bias=False)
            self.head.weight = self.words.weight

        def forward(self, tokens):
            return self.head(self.words(tokens).mean(1))

    class Branching(nn.Linear):
        def __init__(self):
            super().__init__(64, 10)

        def forward(self, images):
            return super().forward(images.flatten(1) if images.sum() > 0 else -images.flatten(1))

    class Counting(Branching):
        calls = 0

        def forward(self, images):
            self.calls += 1
            return nn.Linear.forward(self, images.flatten(1)) + self.calls
"""


def exported(*arguments):
    done = command("export", *arguments)
    assert done.status == 0, done.err
    return done


def session_of(path):
    return onnxruntime.InferenceSession(Path(path).read_bytes())


@pytest.mark.windows
def test_every_format_describes_itself_and_agrees_with_predict(monkeypatch, capfd):
    summary = on_photos("model.name=convnet", "model.args.widths=[8]", "data.image_size=[8,10]")
    shutil.rmtree("photos")
    shutil.move("out", "模型")
    before = contents("模型")
    capfd.readouterr()
    done = exported("模型")
    assert done.err == ""
    assert tuple(capfd.readouterr()) == ("", "")
    folder = Path("模型/export")
    assert {path: content for path, content in contents("模型").items() if path.parent != folder} == before
    about = read_json(folder / "model.json")
    assert about["classes"] == ["blue", "green", "red"]
    assert about["input"]["shape"] == ["batch", 3, 8, 10]
    assert about["format"] == 1
    assert about["weights_sha256"] == summary["weights_sha256"]

    extra, session = {"crosstrain.json": ""}, session_of(folder / "model.onnx")
    program = torch.export.load(io.BytesIO((folder / "model.pt2").read_bytes()), extra_files=extra).module()
    with safetensors.safe_open(shutil.copy(folder / "model.safetensors", "copy"), "pt") as file:
        inside = [file.metadata()["crosstrain"], extra["crosstrain.json"]]
    inside.append(session.get_modelmeta().custom_metadata_map["crosstrain"])
    assert list(map(json.loads, inside)) == [about] * 3
    assert session.get_inputs()[0].shape == about["input"]["shape"]
    assert b"convnet.py" not in (folder / "model.onnx").read_bytes()

    photos("new", count=4, seed=1)
    files = [*map(str, awkward_photos("odd")), *map(str, sorted(Path("new").glob("*/*")))]
    page = (ROOT / "docs/using-a-model.md").read_text("utf-8")
    (script,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert not re.search("framework|torch", script)
    monkeypatch.setattr(sys, "argv", ["label.py", shutil.copy(folder / "model.onnx", "model.onnx"), *files])
    theirs = runpy.run_path(str(write("label.py", script)))
    labels, ours = (
        [line.split()[-1] for line in capfd.readouterr().out.splitlines()],
        predicted("模型", *files),
    )
    assert labels == [line["label"] for line in ours]
    assert len(set(labels)) == 3
    for logits in torch.from_numpy(theirs["logits"]), program(torch.from_numpy(theirs["batch"])):
        assert logits.softmax(1).amax(1).tolist() == pytest.approx(
            [one["probability"] for one in ours], abs=1e-4
        )


@pytest.mark.parametrize("resize", ["pad", "squash"])
def test_the_whole_image_reaches_predict_and_the_manuals_script(resize, monkeypatch):
    on_photos(f"data.resize={resize}", "training.epochs=1")
    exported("out", "--output", "model.onnx")
    files = list(map(str, awkward_photos("odd")))
    (script,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/using-a-model.md").read_text("utf-8"), re.S)
    monkeypatch.setattr(sys, "argv", ["label.py", "model.onnx", *files])
    theirs = runpy.run_path(str(write("label.py", script)))
    assert ("ImageOps.pad" in str(theirs["steps"]["steps"])) == (resize == "pad")
    assert theirs["steps"]["crop_mode"] == {"pad": "border"}.get(resize, resize)
    assert torch.from_numpy(theirs["logits"]).softmax(1).amax(1).tolist() == pytest.approx(
        [one["probability"] for one in predicted("out", *files)], abs=1e-4
    )


def test_a_regression_export_answers_in_the_targets_units():
    on_houses()
    exported("out", "--output", "shipped/prices.v2.onnx")
    assert sorted(path.name for path in Path("shipped").iterdir()) == ["prices.v2.json", "prices.v2.onnx"]
    steps, values = read_json("shipped/prices.v2.json")["preprocessing"], houses("new.csv", seed=1)
    rows = (np.stack([values[name] for name in steps["columns"]], 1) - steps["mean"]) / steps["std"]
    (prices,) = session_of("shipped/prices.v2.onnx").run(None, {"input": rows.astype(np.float32)})
    assert prices[:, 0] == pytest.approx(
        [one["values"]["price"] for one in predicted("out", "new.csv")], abs=1
    )


def test_tied_weights_and_text_of_any_length():
    write("models.py", MODELS)
    text = f"data.source={own('sentences')}", f"data.collate={own('pad')}", f"task.name={own('TextTask')}"
    first = trained(*text, "model.name=models.py:Tied")
    exported("out", "--format", "safetensors", "--format", "pt2")
    assert read_json("out/export/model.json")["input"] == {"shape": ["batch", "any"], "dtype": "int64"}
    program = torch.export.load("out/export/model.pt2").module()
    assert program(torch.ones(1, 40, dtype=torch.int64)).shape == (1, 3)
    frozen = (
        "model.weights=out/export/model.safetensors",
        "training.optimizer.lr=0",
        "seed=5",
        "run.dir=again",
    )
    assert trained(*text, "model.name=models.py:Tied", *frozen)["weights_sha256"] == first["weights_sha256"]


def test_a_length_that_the_model_fixes_stays_fixed():
    fixed = nn.Sequential(nn.Embedding(3, 2), nn.Flatten(), nn.Linear(10, 2))
    assert export.input_shape(export.trace(fixed, InputSpec((5,), "int64", 2))) == ["batch", 5]


def test_a_model_whose_inputs_cannot_be_told_still_gives_safetensors():
    weights = checkpoint(trained(*GAN))["model"]
    assert "its inputs can't be told" in refusal("export", "out", "--format", "all")
    assert not Path("out/export").exists()
    done = exported("out")
    assert "Not exported as pt2 or onnx" in done.err
    assert "the model was not run" in done.out
    torch.testing.assert_close(safetensors.torch.load_file("out/export/model.safetensors"), dict(weights))


def test_an_untraceable_model_and_a_missing_extra_get_a_short_message(monkeypatch):
    write("models.py", MODELS)
    trained("model.name=models.py:Branching", "training.epochs=1")
    message = refusal("export", "out", "--format", "onnx")
    assert "torch.export can't trace the model" in message
    assert len(message.splitlines()) == 2
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert "Run: pip install onnxscript" in refusal("export", "out", "--format", "onnx")


def test_a_failed_check_writes_nothing_and_keeps_the_older_export():
    write("models.py", MODELS)
    trained("training.epochs=1")
    exported("out", "--format", "safetensors", "--output", "shipped")
    before = contents("shipped")
    # Tracing fixes its count.
    trained("model.name=models.py:Counting", "training.epochs=1", "run.dir=counting")
    for place in "shipped", "new/folder":
        done = command("export", "counting", "--format", "safetensors,pt2", "--output", place)
        assert done.status == 1, done.err
        assert "The pt2 export failed its check" in done.err, done.err
    assert contents("shipped") == before
    assert not Path("new").exists()


def test_an_export_that_loses_a_tensor_fails_its_check(monkeypatch):
    trained("training.epochs=1")
    write_all = export.to_safetensors
    monkeypatch.setattr(export, "to_safetensors", lambda all, text: write_all(dict([*all.items()][1:]), text))
    assert "not those of the checkpoint" in command("export", "out", "--format", "safetensors").err


def test_it_replaces_no_file_that_is_not_an_export():
    trained("training.epochs=2")
    write("package.json", '{"name": "mine"}')
    before = contents(".")
    hints = {
        ("--output", "package.safetensors"): "no export wrote it",
        ("--output", "out/run.onnx"): "the run's own files",
        ("--output", "model.pth"): "is no format of export",
        ("--output", "a.onnx", "--format", "pt2"): "does not go with",
        ("--format", "onxx"): "Did you mean onnx?",
        ("onnx",): "Did you mean --format onnx?",
    }
    for arguments, hint in hints.items():
        assert hint in refusal("export", "out", *arguments)
    assert contents(".") == before
    exported("out", "--format", "safetensors")
    write("out/export/model.onnx", "from that export")
    done = exported("out/checkpoints/step-000000013.pt", "--format", "safetensors")
    assert "with other weights: model.onnx" in done.err


def test_in_a_folder_it_replaces_only_its_own_weights():
    trained("training.max_steps=1")
    theirs, arguments = write("hub/model.safetensors", "published"), ("out", "--format", "safetensors", "-o")
    assert "no export wrote it" in refusal("export", *arguments, "hub")
    assert theirs.read_bytes() == b"published"
    exported(*arguments, theirs)
    exported(*arguments, "hub")
