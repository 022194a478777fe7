"""A task's own `evaluate` and `visualize`, and batches that are lists of samples."""

import json
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html

from support import HALT, NOISY, assert_same_run, checkpoint, halted, needs_fsdp, own, read_json, run
from using import command, scores_in


def seeing(name):
    return own(name).replace("own.py:", "seeing.py:")


def job(task="Detection", *more):
    data = f"data.source={seeing('pictures')}", f"data.collate={seeing('as_lists')}"
    # Three samples are as many as an image has channels.
    training = "training.batch_size=3", "training.platform_settings.linux.num_workers=0"
    return *data, f"model.name={seeing('Detector')}", f"task.name={seeing(task)}", *training, *more


def showing(kind="pair", *more):
    return job("Showing", f"task.args.kind={kind}", *more)


def visualized(folder="out"):
    return read_json(Path(folder, "exhibits.json"))["visualized"]


def page():
    return Path("out/report.html").read_text("utf-8")


def events():
    return EventAccumulator("out/tensorboard", {"images": 0, "tensors": 0}).Reload()


def test_evaluate_scores_a_model_that_has_no_loss_in_eval_mode():
    summary = run(*job(), "run.dir=out")
    assert scores_in(summary, "val") == {"val/order/is_sorted": 1, "val/order/seen": 7, "val/count": 7}
    assert command("evaluate", "out", "--json").json["metrics"] == scores_in(summary, "test")
    assert command("replay", "out", "--step", "8", "--split", "val").status == 0
    assert "damaged" not in page()


def test_a_list_of_images_is_shown_as_images_and_not_as_channels():
    run(*job(), "run.dir=out", "training.batch_size=5")
    batch = read_json("out/exhibits.json")["batch"]
    assert len(batch["samples"]) == 5
    assert [one["name"] for one in batch["fields"]][:2] == ["batch[0][0]", "batch[1][0]['boxes']"]


@pytest.mark.full
def test_a_loss_that_needs_train_mode_is_checked_before_it_is_split():
    whole, split = (run(*job(), f"training.accumulation_steps={steps}") for steps in (1, 2))
    assert split["metrics"] == pytest.approx(whole["metrics"])
    with pytest.raises(ValueError, match="would change with the number of processes"):
        run(*job("Summed"), "training.accumulation_steps=2")


@pytest.mark.parametrize("split", ["train", "val"])
def test_nan_in_a_list_of_images_is_traced_to_its_sample(split):
    with pytest.raises(ValueError, match=r"NaN or infinity in (val )?sample 4\b"):
        run(*job(), f"data.args.bad={split}")
    summary = run(*job(), f"data.args.bad={split}", "data.on_error=skip")
    assert summary["skipped_samples"]["names"] == [f"{split} sample 4"]
    assert summary["metrics"]["val/order/seen"] == 7 - (split == "val")


def test_with_no_loss_and_no_monitor_no_epoch_is_the_best(caplog):
    assert run(*job("Unmonitored"), "run.dir=out")["monitor"]["step"] is None
    assert caplog.text.count("no best.pt is kept") == 1
    replayed = command("replay", "out", "--step", "8", "--split", "val")
    assert "It did not fail this time." in replayed.out + replayed.err


def test_evaluate_must_return_a_dict():
    with pytest.raises(ValueError, match=r"evaluate\(\) that returned list. Return a dict"):
        run(*job("Unreadable"))


@pytest.mark.full_after_first
@pytest.mark.parametrize("task", ["WithHelper", "WithShortHelper"])
def test_an_unrelated_evaluate_is_left_alone(task, caplog):
    assert "val/loss" in run(*NOISY, f"task.name={seeing(task)}", "training.epochs=1")["metrics"]
    assert "evaluate is not called, as its parameters are not (model, batch)" in caplog.text


@pytest.mark.full
@pytest.mark.parametrize(("strategy", "val"), [("ddp", 7), ("ddp", 1), ("fsdp", 7)])
def test_metrics_of_boxes_are_the_same_on_two_ranks_with_uneven_shares(on_two, strategy, val):
    pytest.importorskip("pycocotools")
    if strategy == "fsdp":
        needs_fsdp()
    settings = job("WithMap", f"data.args.val={val}")
    one, two = run(*settings), on_two(*settings, f"run.strategy={strategy}")
    assert one["metrics"]["test/boxes/map"] > 0
    assert two["metrics"] == pytest.approx(one["metrics"], rel=1e-5)


@pytest.mark.full
def test_visualize_under_fsdp_with_the_best_weights(on_two):
    needs_fsdp()
    stopping = "training.early_stopping={patience: 1, restore_best: true}", "training.monitor_mode=max"
    summary = on_two(*showing("pair", *stopping, "run.strategy=fsdp", "run.dir=out"))
    assert summary["monitor"]["step"] < summary["steps"]
    assert visualized()["val"][0]["text"] == visualized()["test"][0]["text"]


def test_visualize_shows_each_split_and_changes_nothing():
    plain = run(*job())
    after = torch.get_rng_state()
    assert_same_run(run(*showing(), "run.dir=out"), plain)
    assert torch.equal(torch.get_rng_state(), after)
    shown = visualized()
    assert {split: len(samples) for split, samples in shown.items()} == {"train": 3, "val": 7, "test": 12}
    assert shown["train"][0]["text"].endswith("None")
    assert shown["test"][11]["text"].startswith("sample 11 ")
    assert page().count("<img") == 22
    assert sorted(events().Tags()["images"]) == ["batch", "predictions/test", "predictions/val"]


def test_visualize_gets_the_final_weights_outputs():
    stopping = "training.early_stopping={patience: 1, restore_best: true}", "training.monitor_mode=max"
    summary = run(*showing("pair", *stopping, "run.dir=out"))
    assert summary["monitor"]["step"] < summary["steps"]
    # The first image is black.
    height = 12 + checkpoint(summary, "best")["model"]["height.bias"].item()
    assert float(visualized()["val"][0]["text"].split()[-1]) == pytest.approx(height)


@pytest.mark.full
def test_a_resumed_run_shows_the_same_predictions():
    run(*showing(), HALT, "run.dir=whole")
    halted("epoch_end 8 SIGINT", *showing())
    assert list(visualized()) == ["train"]
    run(*showing(), HALT, "run.dir=out")
    assert visualized()["val"] == visualized("whole")["val"]
    assert "batch/text" not in events().Tags()["tensors"]


@pytest.mark.full_after_first
@pytest.mark.parametrize("kind", ["pil", "bytes", "mask"])
def test_each_kind_of_image_is_shown(kind, caplog):
    run(*showing(kind), "run.dir=out", "training.epochs=1")
    assert page().count("<img") == 22
    assert "visualize" not in caplog.text


def test_text_stays_text():
    run(*showing("text"), "run.dir=out", "training.epochs=1")
    assert "<script" not in page()
    assert page().count("&lt;script&gt;alert(1)") == 22
    rendered = markdown_to_safe_html(events().Tensors("predictions/val/text")[0].tensor_proto.string_val[0])
    assert rendered.startswith("<pre><code>&lt;script&gt;alert(1)&lt;/script&gt;\n\n# ![a](b.png)")


@pytest.mark.full_after_first
@pytest.mark.parametrize(
    ("kind", "cause"), [("other", "seeing.py. KeyError: 'other'"), ("number", "type int can't be shown")]
)
def test_a_failing_visualize_costs_a_warning(kind, cause, caplog):
    assert run(*showing(kind), "run.dir=out", "training.epochs=1")["status"] == "finished"
    assert caplog.text.count("The task's visualize failed on the train set") == 1
    assert cause in caplog.text
    assert page().count("<img") == 3


@pytest.mark.full
def test_exhibits_from_before_visualize_still_open():
    run(*job(), "run.dir=out", "training.epochs=1")
    before, stored = page(), read_json("out/exhibits.json")
    del stored["visualized"]
    Path("out/exhibits.json").write_text(json.dumps(stored))
    assert command("report", "out").status == 0
    assert page() == before


@pytest.mark.full
def test_mlflow_gets_nothing_that_visualize_gave(monkeypatch):
    pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    args = {"tracking_uri": f"sqlite:///{Path('store.db').absolute().as_posix()}"}
    run(*showing(), "run.dir=out", f"callbacks={json.dumps([{'name': 'mlflow', 'args': args}])}")
    (uploaded,) = (file.read_bytes() for file in Path("mlruns").rglob("report.html"))
    assert "sample 11 " in page()
    assert b"sample 11 " not in uploaded
    assert b"data:image" not in uploaded
