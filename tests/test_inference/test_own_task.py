"""A task's own predict and export, the Python functions, and checkpoints without frozen weights."""

import csv
import io
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset

from framework import evaluate, export, predict, train
from support import DEVICE, checkpoint, contents, read_json, write
from using import awkward_photos, command, on_houses, on_photos, predicted, refusal, scores_in, trained

JOB = """
    import numpy as np
    import torch
    from torch import nn


    def points():
        inputs = torch.randn(24, 70)
        sets = [torch.utils.data.TensorDataset(part, part.sum(1, keepdim=True)) for part in inputs.split(8)]
        return dict(zip(["train", "val", "test"], sets))


    def net():
        return nn.Sequential(nn.Linear(70, 70).requires_grad_(False), nn.Dropout(), nn.Linear(70, 1))


    class Plain:
        steps = 0

        def loss(self, model, batch):
            self.steps += model.training
            return (model(batch[0]) - batch[1]).square().mean()

        def state_dict(self):
            return {"steps": self.steps}

        def load_state_dict(self, state):
            self.steps = state["steps"]


    class Echo(Plain):
        def predict(self, model, inputs):
            assert not model.training and not torch.is_grad_enabled()
            if inputs[0] == "state":
                state = {"steps": self.steps, "bias": model[2].bias, "draw": torch.rand(())}
                return [{**state, "of": len(inputs)}] * len(inputs)
            if inputs[0] == "kinds":
                return [{"input": np.float32(0.1), "nan": torch.tensor([torch.nan]), "n": np.arange(2)}]
            wrong = {"few": [], "columns": {"a": [1]}, "object": [object()]}
            if isinstance(inputs[0], str):
                return wrong.get(inputs[0], [text.upper() for text in inputs])
            return [one if isinstance(one, dict) else np.asarray(one) for one in inputs]

        def export(self, model, folder):
            assert not model.training
            torch.save(model.state_dict(), folder / "weights.pt")
            (folder / "code").mkdir()
            (folder / "code" / "net.py").write_text(f"steps = {self.steps}")


    class Failing(Plain):
        def export(self, model, folder):
            (folder / "half").touch()
            raise RuntimeError("no room")
"""
SMALL = "run.checkpoint_weights=trainable"


def on_points(*overrides):
    write("job.py", JOB)
    job = "data.source=job.py:points", "model.name=job.py:net", "task.name=job.py:Echo"
    return trained(*job, "training.batch_size=4", "training.optimizer.lr=0.001", *overrides)


def from_objects(task, **run):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(70, 70).requires_grad_(False), nn.Linear(70, 1))
    data = {name: TensorDataset(torch.randn(8, 70), torch.randn(8, 1)) for name in ("train", "test")}
    no_workers = {name: {"num_workers": 0} for name in ("linux", "windows", "macos")}
    training = {"epochs": 1, "batch_size": 4, "precision": "fp32", "platform_settings": no_workers}
    config = {"training": training, "run": {"dir": "out", "device": DEVICE, "threads": 1, **run}}
    return train(config, model=model, data=data, task=task), model, data


def squared_error(model, batch):
    return (model(batch[0]) - batch[1]).square().mean()


def answers(*arguments):
    return [line["prediction"] for line in predicted("out", *arguments)]


def test_a_task_predicts_texts_rows_and_images():
    on_points()
    assert predicted("out", "--text", "a=b") == [{"format": 1, "input": "a=b", "prediction": "A=B"}]
    Path("lines.txt").write_bytes("\u00e9 one\r\n\r\n# two\u2028 \r\n".encode("utf-16"))
    assert answers("lines.txt") == ["\u00c9 ONE", "# TWO\u2028 "]
    assert [line["row"] for line in predicted("out", "lines.txt")] == [1, 3]
    write("rows.csv", 'id;text\n01;"two\nlines"\n# 2;Total\n')
    assert [line["text"] for line in predicted("out", "rows.csv")] == ["two\nlines", "Total"]
    write("rows.jsonl", '{"n": [1]}\n')
    assert predicted("out", "rows.jsonl") == [{"format": 1, "file": "rows.jsonl", "row": 1, "n": [1]}]
    files = awkward_photos("odd")
    pixels = answers("odd")
    assert {np.shape(one) for one in pixels} == {(16, 24, 3)}
    opened = [Image.open(io.BytesIO(Path(file).read_bytes())) for file in files]
    assert [one["prediction"] for one in predict("out", opened)] == pixels
    assert len(predicted("out", "--text", "a", "rows.csv", "odd", "lines.txt")) == 10
    np.save("ready.npy", np.zeros((2, 70), np.float32))
    assert list(predicted("out", "ready.npy")[0]) == ["format", "file", "row", "outputs"]


def test_the_task_is_as_trained_and_seeded_and_its_answers_are_checked():
    summary = on_points()
    records = predict(summary, ["state"] * 5)
    assert [one["of"] for one in records] == [4, 4, 4, 4, 1]
    assert records[0]["steps"] == summary["steps"]
    assert torch.equal(torch.tensor(records[0]["bias"]), checkpoint(summary)["model"]["2.bias"])
    assert predict(summary, ["state"] * 5) == records
    kinds = {"format": 1, "input": "kinds", "predicted_input": 0.1, "nan": [None], "n": [0, 1]}
    assert predict(summary, "kinds") == [kinds]
    assert "returned 0 value(s) for 1 input(s)" in refusal("predict", "out", "--text", "few")
    assert "returned a dict for 1 input(s)" in refusal("predict", "out", "--text", "columns")
    assert "returned a object" in refusal("predict", "out", "--text", "object")
    assert "--top 2" in refusal("predict", "out", "--text", "a", "--top", 2)
    assert "predict(model, inputs)" in refusal("predict", "out", "--text", "a", "task.name=job.py:Plain")
    write("a.txt", "a")
    assert "predict(model, inputs)" in refusal("predict", "out", "a.txt", "task.name=job.py:Plain")


def test_answers_stay_text_and_bad_lines_are_named():
    on_points()
    write("rows.jsonl", '{"a": "=1+1"}\n' * 4 + '{"@b": "\\u001b[2J", "c": [1]}\n')
    assert command("predict", "out", "rows.jsonl", "-o", "new.csv").status == 0
    rows = list(csv.reader(Path("new.csv").read_text("utf-8-sig").splitlines()))
    assert rows[:2] == [["file", "row", "a", "'@b", "c"], ["rows.jsonl", "1", "'=1+1", "", ""]]
    assert command("predict", "out", "rows.jsonl").out.split()[-2:] == ["\\x1b[2J", "[1]"]
    assert "is one of the inputs" in refusal("predict", "out", "rows.jsonl", "-o", "rows.jsonl")
    write("bad.jsonl", '[1]\n{"a": \n{"a": 1}\n')
    write("bad.csv", "a,b\n1,2,3\n")
    Path("bad.txt").write_bytes(b"fine\ncaf\xe9\n")
    write("empty.txt")
    write("titled.csv", "Reviews,\nid,text\n1,fine\n")
    assert "remove any title" in refusal("predict", "out", "titled.csv")
    done = command("predict", "out", "bad.jsonl", "bad.csv", "bad.txt", "empty.txt", "--format", "jsonl")
    assert done.status == 2
    assert len(done.lines) == 2
    for place in "bad.jsonl:1:", "bad.jsonl:2:", "bad.csv:2:", "bad.txt:2:", "empty.txt:":
        assert place in done.err
    with pytest.raises(ValueError, match=r"^bad.jsonl:1: is no JSON object"):
        predict("out", Path("bad.jsonl"))


@pytest.mark.windows
def test_a_task_exports_a_folder_and_replaces_only_its_own():
    summary = on_points()
    assert "the task's own export" in command("export", "out").out
    folder = export(summary)
    assert folder == Path("out/export/model")
    assert read_json(folder / "crosstrain-export.json")["weights_sha256"] == summary["weights_sha256"]
    assert torch.equal(torch.load(folder / "weights.pt")["2.bias"], checkpoint(summary)["model"]["2.bias"])
    before = contents("out")
    assert command("export", "out", "task.name=job.py:Failing").status == 1
    assert contents("out") == before
    assert list(folder.parent.iterdir()) == [folder]
    write(folder / "weights.pt", "edited")
    assert "no export wrote weights.pt" in refusal("export", "out")
    write("mine/notes.md")
    assert "no export wrote notes.md" in refusal("export", "out", "-o", "mine")
    assert "is a file" in refusal("export", "out", "-o", "job.py")
    assert "run's own files" in refusal("export", "out", "-o", "out/checkpoints/model")
    assert export("out", output="new/v1.final") == Path("new/v1.final")
    assert export("out", format="safetensors") == Path("out/export/model.safetensors")
    assert "export(model, folder)" in refusal("export", "out", "--format", "task", "task.name=job.py:Plain")
    Path("job.py").unlink()
    assert answers("--text", "still trusted") == ["STILL TRUSTED"]


def test_a_strangers_task_needs_trust():
    on_points("model.name=torch.nn:Linear", "model.args={in_features: 70, out_features: 1}")
    Path("job.py").unlink()
    shutil.rmtree("user-cache")
    own_model = "model.name=torch.nn:Linear"
    assert "task.name: job.py:Echo" in refusal("predict", "out", "--text", "a", own_model)
    assert "task.name: job.py:Echo" in refusal("export", "out", own_model)
    assert command("export", "out", "--format", "safetensors", own_model).status == 0
    assert answers("--text", "a", "--trust") == ["A"]


def test_a_run_from_objects_asks_for_those_that_it_needs():
    summary, model, data = from_objects(squared_error, checkpoint_weights="trainable")
    model[1].reset_parameters()
    scores = evaluate(summary, model=model.train(), data=data, task=squared_error)
    assert scores["metrics"] == scores_in(summary, "test")
    assert model.training
    alone = evaluate(summary, model=model, data={"test": data["test"]}, task=squared_error)
    assert alone["metrics"] == scores["metrics"]
    with pytest.raises(ValueError, match=r"data.source was a Python object"):
        evaluate(summary, model=model, task=squared_error)
    np.save("ready.npy", np.zeros((2, 70), np.float32))
    assert len(predict(summary, Path("ready.npy"), model=model)) == 2
    assert "model.name was a Python object" in refusal("predict", "out", "ready.npy")
    with pytest.raises(ValueError, match=r"task.name was a Python object"):
        predict(summary, "a text", model=model)
    assert export(summary, model=model, format="safetensors").is_file()
    with pytest.raises(TypeError, match="model=model"):
        evaluate(summary, model)
    model[0].reset_parameters()
    with pytest.raises(ValueError, match=r"last.pt: .* has another 0.weight.\nBuild the model again"):
        evaluate(summary, model=model, data=data, task=squared_error)


def test_the_functions_return_what_the_commands_print():
    summary = on_houses("training.epochs=1")
    assert evaluate(summary, split="val") == command("evaluate", "out", "--split", "val", "--json").json
    assert predict("out", [Path("houses.csv")]) == predicted("out", "houses.csv")
    with pytest.raises(ValueError, match=r"pathlib.Path"):
        predict("out", "houses.csv")
    assert "val/loss" in evaluate(summary, task=squared_error, split="val")["metrics"]


def test_a_checkpoint_without_frozen_weights_is_completed():
    summary = on_points(SMALL)
    assert isinstance(checkpoint(summary)["model"]["0.weight"], str)
    assert evaluate("out", checkpoint="out/checkpoints/last.pt")["metrics"] == scores_in(summary, "test")
    assert answers("--text", "a") == ["A"]
    whole = safetensors.torch.load(export("out", format="safetensors").read_bytes())
    assert read_json("out/export/model.json")["weights_sha256"] == summary["weights_sha256"]
    assert torch.equal(torch.load(export("out") / "weights.pt")["0.weight"], whole["0.weight"])
    assert "has another 0.weight" in refusal("evaluate", "out", "seed=5")
    again = "model.weights=out/checkpoints/last.pt", "training.optimizer.lr=0"
    assert on_points(*again, "run.dir=again")["weights_sha256"] == summary["weights_sha256"]
    with pytest.raises(ValueError, match=r"leaves out the frozen weights.*--format safetensors"):
        on_points(*again, "run.dir=other", "seed=5")


def test_a_built_in_model_is_built_again_for_its_frozen_weights():
    summary = on_photos(SMALL, "model.freeze_backbone=true", "training.epochs=1")
    assert isinstance(checkpoint(summary)["model"]["1.weight"], str)
    assert evaluate("out", split="val")["metrics"] == scores_in(summary, "val")
    assert len(predicted("out", "photos/red")) == 12
