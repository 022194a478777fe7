"""crosstrain evaluate, and how all three commands find a run, its weights and its code."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from support import GAN, HALT, NOISY, ROOT, checkpoint, contents, crosstrain, halted, own, read_json, write
from using import (
    command,
    houses,
    on_houses,
    on_photos,
    on_tags,
    photos,
    refusal,
    scores_in,
    tagged,
    trained,
)

MODEL = """
    import torch
    from helpers import SCALE

    class Net(torch.nn.Linear):
        def __init__(self):
            super().__init__(64, 10)

        def forward(self, inputs):
            print("a line of the user's")
            return super().forward(inputs.flatten(1)) * SCALE
"""


def evaluated(*arguments):
    return command("evaluate", *arguments, "--json").json


def forget(*modules):
    for name in [name for name in sys.modules if name.partition(".")[0] in modules]:
        del sys.modules[name]


def test_it_gives_the_test_scores_again_and_changes_nothing():
    summary = trained("training.averaging.name=ema", "data.augment.shift=2")
    before = contents("out")
    found = evaluated("out")
    assert found["metrics"] == scores_in(summary, "test")
    assert found["same_data"]
    assert sum(one["count"] for one in found["details"]["classes"].values()) == 360
    assert evaluated("out", "--split", "val")["metrics"] == scores_in(summary, "val")
    shown = command("evaluate", "out").out
    assert "last.pt, from step 26 (the averaged weights)" in shown
    assert "taken for" in shown
    # Augmentation would differ with the seed.
    whole = [evaluated("out", "--split", "train", f"seed={n}") for n in (1, 2)]
    assert whole[0]["metrics"] == whole[1]["metrics"]
    assert whole[0]["metrics"]["train/count"] == 1293
    assert contents("out") == before


def test_the_default_weights_are_those_that_early_stopping_restored():
    spoil = json.dumps([{"name": own("Spoil"), "args": {"step": 20, "value": 0.5}}])
    summary = trained("training.early_stopping.patience=1", "training.epochs=4", f"callbacks={spoil}")
    best, last = evaluated("out"), evaluated("out", "--checkpoint", "last")
    assert best["step"] == 13
    assert best["metrics"] == scores_in(summary, "test")
    assert last["step"] == 26
    assert last["metrics"]["test/accuracy"] < 0.3
    assert evaluated("out/checkpoints/last.pt") == last
    assert evaluated("out", "--checkpoint", "step-000000013.pt")["metrics"] == best["metrics"]
    # As a resume writes one that was lost.
    torch.save({"format": 1, "step": 13, "model": checkpoint(summary, "best")["model"]}, "bare.pt")
    assert evaluated("out", "--checkpoint", "bare.pt")["metrics"] == best["metrics"]


def test_an_interrupted_run_with_a_damaged_checkpoint_is_used_and_left_as_it_is():
    halted("step 20 SIGINT")
    assert evaluated("out")["step"] == 20
    last = Path("out/checkpoints/last.pt")
    last.write_bytes(last.read_bytes()[:-500])
    before = contents("out")
    done = command("evaluate", "out", "--json")
    assert done.json["step"] == 13
    assert contents("out") == before
    assert "has not finished" in done.err
    assert "last.pt is damaged" in done.err


def test_a_run_that_is_still_training_can_be_used():
    write(
        "look.py",
        """
        import numpy as np
        from using import predicted

        def looker():
            def look(event):
                if event.name == "step" and event.step == 15:
                    np.save("seen.npy", [len(predicted("out", "digits.npy"))])
            return look
    """,
    )
    np.save("digits.npy", np.zeros((3, 1, 8, 8), np.uint8))
    watched = trained("callbacks=[{name: 'look.py:looker'}]")
    assert np.load("seen.npy").tolist() == [3]
    assert watched["weights_sha256"] == trained("run.dir=alone")["weights_sha256"]


def test_a_run_from_before_the_record_opens_its_data():
    shutil.copytree(ROOT / "tests/stored/run-1/run", "old")
    found = evaluated("old", "--checkpoint", "best", "--split", "val")
    assert found["metrics"]["val/accuracy"] == read_json("old/summary.json")["metrics"]["val/accuracy"]
    assert command("export", "old", "--format", "safetensors").status == 0
    assert read_json("old/export/model.json")["classes"] == list("0123456789")


def test_a_users_task_gets_its_state_and_metrics_back():
    write(
        "task.py",
        """
        import torch.nn.functional as F

        class Counting:
            steps = 0

            def loss(self, model, batch):
                self.steps += model.training
                loss = F.cross_entropy(model(batch[0]), batch[1])
                return {"loss": loss, "steps": loss.new_tensor(self.steps)}

            def state_dict(self):
                return {"steps": self.steps}

            def load_state_dict(self, state):
                self.steps = state["steps"]
    """,
    )
    summary = trained(*NOISY, "task.name=task.py:Counting")
    found = evaluated("out")
    assert found["metrics"] == scores_in(summary, "test")
    assert found["details"] is None
    assert found["same_data"]
    assert found["metrics"]["test/steps"] == summary["steps"]
    assert not evaluated("out", "data.args.test=4")["same_data"]


def test_with_no_test_split_val_is_scored():
    summary = trained(*GAN)
    assert evaluated("out")["metrics"] == scores_in(summary, "val")
    assert "no such split. It has: train, val" in refusal("evaluate", "out", "--split", "test")


@pytest.mark.windows
def test_other_folders_get_the_runs_labels_by_name():
    summary = on_photos()
    shutil.move("photos", "搬走了")
    assert "Say where it is now" in refusal("evaluate", "out")
    moved = evaluated("out", "data.root=搬走了")
    assert moved["metrics"] == scores_in(summary, "test")
    assert moved["same_data"]
    photos("some", ["green", "red"], 3, seed=1)
    photos("one", ["red"], 3, seed=1)
    photos("only/test", ["red"], 2, seed=1)
    photos("uneven/train", ["blue", "green"], 2, seed=1)
    photos("uneven/test", ["green", "red"], 2, seed=1)
    for root, split, count in (
        ("some", "all", 6),
        ("one", "all", 3),
        ("only", "test", 2),
        ("uneven", "test", 4),
    ):
        done = command("evaluate", "out", f"data.root={root}", "--json")
        metrics = done.json["metrics"]
        assert metrics[f"{split}/accuracy"] == 1
        assert metrics[f"{split}/count"] == count
        assert done.err == ""
        assert done.json["details"]["confusion"]["red"].keys() == {"red"}
    assert "fingerprint differs" in command("evaluate", "out", "data.root=some").out
    shutil.move("some/green", "some/gren")
    assert "class gren, which the run was not trained on. Did you mean green?" in refusal(
        "evaluate", "out", "data.root=some"
    )


def test_missing_data_gets_the_fix_only_from_a_source_that_needs_it():
    on_houses("training.epochs=1")
    Path("houses.csv").unlink()
    assert "houses.csv: the run's data is not there. Say where it is now" in refusal("evaluate", "out")
    assert "Say where it is now" not in refusal("evaluate", "out", "data.root=other.csv")
    trained("run.dir=digits", "data.root=nowhere", "training.max_steps=1")
    assert evaluated("digits")["same_data"]


def test_an_unreadable_file_stops_it_or_is_skipped_and_named():
    on_photos()
    photos("new", count=2)
    write("new/red/bad.png", "no image")
    assert "bad.png" in refusal("evaluate", "out", "data.root=new")
    found = evaluated("out", "data.root=new", "data.on_error=skip")
    assert found["metrics"]["all/count"] == 6
    assert [Path(one).name for one in found["skipped"]] == ["bad.png"]


def test_a_users_image_folder_with_fewer_classes_is_renumbered():
    write(
        "source.py",
        """
        from pathlib import Path
        import numpy as np, torch
        from PIL import Image

        class Folder:
            def __init__(self, root):
                self.files = sorted(Path(root).glob("*/*.png"))
                self.classes = sorted({file.parent.name for file in self.files})

            def __len__(self):
                return len(self.files)

            def __getitem__(self, n):
                pixels = torch.tensor(np.array(Image.open(self.files[n]))).mean((0, 1), dtype=torch.float32)
                return pixels / 64 - 2, self.classes.index(self.files[n].parent.name)

        def make(root):
            return {"train": Folder(root), "test": Folder(root)}
    """,
    )
    photos()
    photos("some", ["green", "red"], 2)
    trained("data.source=source.py:make", "data.root=photos", "training.batch_size=6")
    assert evaluated("out", "data.root=some")["details"]["confusion"] == {
        "green": {"green": 2},
        "red": {"red": 2},
    }


def test_another_tables_columns_and_labels_are_matched_by_name():
    summary = on_houses()
    assert evaluated("out")["metrics"] == scores_in(summary, "test")
    houses("a.csv", seed=1)
    houses("b.csv", ("price", "rooms", "area"), seed=1)
    houses("c.csv", ("price", "rooms"), seed=1)
    plain = evaluated("out", "data.root=a.csv")["metrics"]
    assert evaluated("out", "data.root=b.csv")["metrics"] == plain
    assert plain["all/r2"] > 0.9
    assert "has no column area" in refusal("evaluate", "out", "data.root=c.csv")
    shutil.rmtree("out")
    on_tags()
    tagged("north.csv", ["north"])
    figures = evaluated("out", "data.root=north.csv")["details"]["classes"]
    assert figures["north"]["f1"] == 1
    assert figures["east"]["count"] == 0
    assert "scored as absent" in command("evaluate", "out", "data.root=north.csv").err
    assert evaluated("out", "seed=1")["metrics"] == evaluated("out")["metrics"]


@pytest.mark.parametrize("place", ["net.py:Net", "code/net.py:Net", "pack.net:Net", "../outer/net.py:Net"])
def test_the_runs_copy_stands_in_for_code_that_has_changed_or_gone(place, tmp_path, monkeypatch):
    Path("project").mkdir()
    monkeypatch.chdir("project")
    is_module = place.startswith("pack")
    file = write("pack/net.py" if is_module else place.rpartition(":")[0], MODEL)
    if is_module:
        write("pack/__init__.py")
        write(file, MODEL.replace("from helpers", "from pack.helpers"))
    write(file.with_name("helpers.py"), "SCALE = 1")
    search_path = list(sys.path)
    expected = scores_in(trained(f"model.name={place}"), "test")
    kept = contents("out")

    def check(*arguments, same_scores, uses_copy):
        forget("net", "helpers", "pack")
        sys.path[:] = search_path
        done = command("evaluate", *arguments, "--json")
        assert (done.json["metrics"] == expected) is same_scores
        assert ("run's copy" in done.err) is uses_copy

    check("out", same_scores=True, uses_copy=False)
    write(file.with_name("helpers.py"), "SCALE = -100")
    check("out", same_scores=True, uses_copy=True)
    check("out", f"model.name={place}", same_scores=False, uses_copy=False)
    assert contents("out") == kept
    shutil.move("out", tmp_path / "moved")
    shutil.rmtree(tmp_path / "outer", ignore_errors=True)
    monkeypatch.chdir(tmp_path)
    check("moved", same_scores=True, uses_copy=True)


def test_a_run_from_a_windows_gpu_works_from_another_folder():
    write("net.py", MODEL)
    write("helpers.py", "SCALE = 1")
    summary = trained("model.name=net.py:Net")
    config = Path("out/config.yaml")
    text = (
        config.read_text("utf-8").replace("device: cpu", "device: cuda").replace("threads: 1", "threads: 999")
    )
    config.write_text(text.replace("cache_dir: cache", "cache_dir: Q:\\cache"), "utf-8")
    Path("elsewhere").mkdir()
    done = crosstrain("evaluate", "../out", "--json", cwd="elsewhere")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["metrics"] == pytest.approx(scores_in(summary, "test"), rel=1e-3)


def test_the_input_of_a_stream_is_recorded_and_outlasts_a_resume():
    stream = f"data.source={own('stream')}", "model.args.num_classes=3", "training.batch_size=8"
    halted("step 2 SIGINT", *stream)
    seen = {"shape": [4], "dtype": "float32", "highest": None}
    assert read_json("out/run.json")["interface"]["input"] == seen
    trained(HALT, *stream)
    assert read_json("out/run.json")["interface"]["input"] == seen


def test_mistakes_get_a_cure():
    trained("run.dir=runs/first")
    Path("empty").mkdir()
    torch.save({"weight": torch.zeros(1)}, "foreign.pt")
    hints = {
        ("runs/frist",): "there is no such run",
        ("runs",): "such as " + str(Path("runs/first")),
        ("empty",): "holds no run.json",
        ("foreign.pt",): "is not in a run folder",
        ("runs/first/config.yaml",): "is not a checkpoint",
        ("runs/first", "photos"): "write data.root=photos",
        ("runs/first", "--splt", "val"): "is not an option",
        ("runs/first", "--split", "tset"): "Did you mean test?",
        ("runs/first", "--checkpoint", "bets"): "Choose from: best, last, best.pt",
        ("runs/first", "--checkpoint", "foreign.pt"): "no run wrote it",
        ("runs/first", "training.batch=2"): "training.batch is not a setting",
        ("runs/first", "data.image_size=4"): "the run's own preprocessing",
        ("runs/first", "model.args.hidden=[5]"): "don't fit the model",
        ("runs/first", "model.name=gone.py:Net"): "gone.py, which does not exist",
    }
    for arguments, hint in hints.items():
        assert hint in refusal("evaluate", *arguments)
    shutil.rmtree("runs/first/checkpoints")
    assert "holds no whole checkpoint" in refusal("predict", "runs/first", "x.png")


def test_an_installed_module_is_not_taken_for_the_users_package(monkeypatch):
    write("lib/far/__init__.py")
    write(
        "lib/far/rows.py", "import torch\nload = lambda: {'train': [(torch.ones(4), 0), (torch.zeros(4), 1)]}"
    )
    monkeypatch.syspath_prepend(Path("lib").resolve())
    Path("project").mkdir()
    monkeypatch.chdir("project")
    try:
        trained("data.source=far.rows:load", "data.collate=torch.utils.data:default_collate")
        done = command("evaluate", "out", "--split", "train")
    finally:
        forget("far")
    assert done.status == 0, done.err
    assert "run's copy" not in done.err, done.err


def test_intervals_are_the_runs_by_group_and_other_data_needs_no_groups():
    rng = np.random.default_rng(0)
    rows = [(f"{rng.normal(n // 4 % 2):.3f}", "ab"[n // 4 % 2], f"p{n // 4}") for n in range(120)]
    write("all.csv", "\n".join(["x,label,patient", *map(",".join, rows)]))
    write("other.csv", "\n".join(["x,label", *(f"{x}1,{label}" for x, label, _ in rows)]))
    grouped = "data.group=patient", "data.test_fraction=0.4", "task.args.class_weights=balanced"
    summary = trained("data.source=table", "data.root=all.csv", *grouped)
    found = command("evaluate", "out", "--json").json
    assert (found["metrics"], found["intervals"]) == (scores_in(summary, "test"), summary["intervals"])
    assert found["details"]["groups"] == 12
    done = command("evaluate", "out", "data.root=other.csv", "--json")
    assert done.json["metrics"]["all/count"] == 120
    assert "finds no groups" in done.err
