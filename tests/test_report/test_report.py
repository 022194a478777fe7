import base64
import io
import json
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.context import RequestContext
from tensorboard.plugins.hparams import backend_context, metadata

from framework import make_loader
from framework.data.batching import MicroBatch, MicroBatchInfo
from framework.engine.debug import BatchPreview
from framework.host.errors import InputError
from framework.host.resources import usable_cpus
from framework.report.html import write_report
from framework.report.run_files import redact, shown_settings
from support import (
    GAN,
    HALT,
    ROOT,
    config_of,
    contents,
    halted,
    own,
    python,
    quick_config,
    read_json,
    two_ranks,
    write,
)
from using import ON_PHOTOS, command, on_houses, on_tags, photos, refusal, trained

# The inputs are the logits, so each sample's loss is known beforehand. The label is always 0.
KNOWN = """
    import torch

    def margin(index):
        return (index * 7) % 41 - 20.5

    class Margins:
        classes = ["cat", "dog"]

        def __len__(self):
            return 41

        def __getitem__(self, index):
            if index in (4, 5, 22, 36):
                raise OSError("unreadable")
            return torch.tensor([0.0, margin(index) / 4]), 0

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ((torch.tensor([0.0, margin(index) / 4]), 0) for index in range(41))

    def data():
        return {"train": Margins(), "test": Margins()}

    def stream():
        return {"train": Stream(), "test": Stream()}

    class Same(torch.nn.Linear):
        def __init__(self):
            super().__init__(1, 1, bias=False)

        def forward(self, inputs):
            return inputs + 0 * self.weight

    def backwards(samples):
        return torch.utils.data.default_collate(samples[::-1])
"""
ON_KNOWN = (
    "data.source=known.py:data",
    "model.name=known.py:Same",
    "training.batch_size=12",
    "data.on_error=skip",
)
BY_LOSS = sorted(range(41), key=lambda index: -((index * 7) % 41))


class Page(HTMLParser):
    def __init__(self, path="out/report.html"):
        super().__init__()
        self.source = Path(path).read_text("utf-8")
        self.tags, self.texts, self.rows = [], [], []
        self.feed(re.sub(r"(?s)<style>.*?</style>|<wbr>", "", self.source))
        self.text = " ".join(self.texts)

    def handle_starttag(self, name, attributes):
        self.tags.append((name, dict(attributes)))
        if name == "tr":
            self.rows.append([])
        elif name in ("th", "td"):
            self.rows[-1].append("")

    def handle_endtag(self, name):
        if name == "table":
            self.rows.append([])

    def handle_data(self, text):
        self.texts.append(text)
        if self.rows and self.rows[-1]:
            self.rows[-1][-1] += text

    def row(self, name):
        return next((row[1:] for row in self.rows if row[:1] == [name]), None)

    def all(self, name, attribute):
        return [given[attribute] for tag, given in self.tags if tag == name and attribute in given]

    @property
    def lines(self):
        """The stretches of each line in the charts, as lists of points."""
        paths = re.findall(r'</title><path class="line c\d" d="([^"]*)"', self.source)
        stretches = ([stretch.split("L") for stretch in path.split("M")[1:]] for path in paths)
        return [[[tuple(map(float, p.split())) for p in stretch] for stretch in one] for one in stretches]


def pixels(uri):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2]))))


def mistakes(split="test"):
    return read_json("out/exhibits.json")["mistakes"][split]


def reported(*runs):
    assert command("report", *runs, "--output", "page.html").status == 0
    return Page("page.html")


def old_run(name="out", **summary):
    """A copy of a run of the first release."""
    shutil.copytree(ROOT / "tests/stored/run-1/run", name, ignore=shutil.ignore_patterns("*.pt"))
    edit(f"{name}/summary.json", lambda stored: stored.update(summary))
    return name


def edit(path, change):
    change(stored := read_json(path))
    write(path, json.dumps(stored))


def log_losses(values):
    lines = (json.dumps({"format": 1, "step": n, "train/loss": one}) for n, one in enumerate(values, 1))
    write("out/metrics.jsonl", "".join(f"{line}\n" for line in lines))


def test_a_run_leaves_one_file_that_the_command_makes_again_from_the_folder_alone():
    summary = trained()
    page, scores = Page(), read_json("out/scores.json")["test"]["confusion"]
    assert f"test/accuracy {summary['metrics']['test/accuracy']:.4f}" in page.text
    assert [len(stretch) for (stretch,) in page.lines] == [4, 2, 4, 2, 2, 2, 2, 2, 4]
    assert page.row("3") == [str(scores["3"].get(str(digit), "")) for digit in range(10)]
    assert page.row("training.batch_size") == ["100"]
    assert page.row("torch") == [torch.__version__]
    assert "computing" in page.text
    assert page.row("usable CPUs") == [str(usable_cpus())]
    assert f"numpy  {np.__version__}" in page.text
    assert [pixels(uri).shape for uri in page.all("img", "src")] == [(8, 8)] * (16 + 12 + 12)
    assert not re.search(r"<script|<link|href=|url\(|@import", page.source)
    Path("out/report.html").unlink()
    shutil.rmtree("out/checkpoints")
    done = python("-X", "importtime", "-m", "framework", "report", "out")
    assert done.stdout.strip() == f"Wrote {Path('out/report.html')}"
    assert Page().source == page.source
    assert not re.search(r"\| +(torch|numpy)$", done.stderr, re.MULTILINE)


def test_the_pictures_are_the_files_with_their_labels():
    photos()
    for file in Path("photos").rglob("*.png"):
        Image.open(file).resize((8, 8)).save(file)
    # A rate of next to nothing, so that there are mistakes.
    trained(
        *ON_PHOTOS, "data.augment.resized_crop=false", "training.optimizer.lr=1e-9", "data.test_fraction=0.4"
    )
    files = {np.asarray(Image.open(file)).tobytes(): file for file in Path("photos").rglob("*.png")}
    shown = read_json("out/exhibits.json")["batch"]["samples"]
    assert [files[pixels(one["picture"]).tobytes()].parent.name for one in shown] == [
        o["label"] for o in shown
    ]
    assert len(shown) == 16
    assert len(mistakes()) > 0
    for one in mistakes():
        assert files[pixels(one["picture"]).tobytes()] == Path("photos", one["name"])
        assert one["answer"] != one["truth"] == one["name"].partition("/")[0]
        assert one["name"] in Page().text


def test_a_mixed_sample_names_both_of_its_classes():
    chosen = "data.augment.mixup=1.0", "training.max_steps=1"
    trained(*chosen)
    labels = next(iter(make_loader(config_of(*chosen))))[1]
    row = next(row for row in range(16) if 0.6 < labels[row].max() < 0.9)
    (most, less), (first, second) = (one.tolist() for one in labels[row].topk(2))
    assert f"{most:.0%} {first} + {less:.0%} {second}" in Page().texts


@pytest.mark.full_after_first
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_worst_mistakes_are_named_rightly_among_micro_batches_and_skipped_samples(ranks):
    write("known.py", KNOWN)
    chosen = *ON_KNOWN, "training.accumulation_steps=2", "training.epochs=1"
    if ranks == 1:
        trained(*chosen)
    else:
        two_ranks("-m", "framework", "train", quick_config(), "run.dir=out", *chosen)
    worst = [index for index in BY_LOSS if index not in (4, 5, 22, 36)][:12]
    assert [one["name"] for one in mistakes()] == [f"sample {index}" for index in worst]
    confidence = torch.tensor(((worst[0] * 7) % 41 - 20.5) / 4).sigmoid().item()
    assert mistakes()[0]["confidence"] == pytest.approx(confidence)
    assert Page().row(f"sample {worst[0]}")[:4] == [
        "cat",
        "dog",
        f"{confidence:.0%}",
        f"{-np.log(1 - confidence):.4f}",
    ]


def test_a_stream_gives_positions_and_a_collate_function_only_the_batch():
    write("known.py", KNOWN)
    trained(*ON_KNOWN[:3], "data.source=known.py:stream")
    assert [one["name"] for one in mistakes()] == [f"sample {index}" for index in BY_LOSS[:12]]
    shutil.rmtree("out")
    trained(*ON_KNOWN, "data.collate=known.py:backwards")
    assert BY_LOSS[0] == 35
    assert mistakes()[0]["name"] == "one of test samples 24 to 35"


def test_a_regression_shows_the_rows_that_it_misses_most():
    on_houses("training.epochs=1")
    lines = Path("houses.csv").read_text().splitlines()
    errors = [abs(float(one["answer"]) - float(one["truth"])) for one in mistakes()]
    assert len(errors) == 6
    assert errors == sorted(errors, reverse=True)
    for one in mistakes():
        assert lines[int(one["name"].removeprefix("houses.csv:")) - 1].endswith(f",{one['truth']}")
    assert Page().row("batch[0]")[:2] == ["[8, 2]", "float32"]
    assert Page().row("target") == ["mae", "rmse", "r2", "count"]


def test_a_multilabel_task_lists_only_wrong_answers():
    on_tags()
    assert mistakes() == []
    assert "made no mistake on the test set" in Page().text
    shutil.rmtree("out")
    trained("data.source=table", "data.root=tags.csv", "task.name=multilabel", "task.args.threshold=0.999")
    assert {one["answer"] for one in mistakes()} == {"none"}
    assert {one["truth"] for one in mistakes()} <= {"east", "north", "east, north"}


def test_a_task_of_ones_own_has_curves_and_a_batch():
    trained(*GAN, "training.epochs=1")
    assert "critic_loss" in Page().text
    assert "mistakes" not in Page().text
    assert Page().row("part") == ["shape", "type", "range", "first sample"]


def test_any_batch_is_described_once_and_none_of_it_is_held():
    ids, image = torch.tensor([[50256, 7, 9], [1, 2, 3]]), torch.rand(2, 12, 10, 3)
    batch = {"ids": ids, "text": ["a b", "c"], "more": {"image": image, "odd": object()}}
    preview, parts = (
        BatchPreview(),
        [MicroBatch(None, MicroBatchInfo(0, 2, False)), MicroBatch(batch, MicroBatchInfo(2, 2, True))],
    )
    assert list(preview.watch(iter(parts))) == parts
    assert preview.fields[0] == ("batch['ids']", "[2, 3]", "int64", "1 to 50256", "50256, 7, 9")
    assert [field.dtype for field in preview.fields] == ["int64", "str", "float32", "object"]
    second = image[1].clone()
    image.zero_()
    assert torch.equal(preview.images[1].planes, second.permute(2, 0, 1))
    assert preview.watch(later := iter(parts)) is later


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.uint16, torch.bfloat16])
def test_tensors_of_any_type_are_described(dtype):
    preview = BatchPreview()
    list(preview.watch(iter([MicroBatch(torch.eye(2).to(dtype), MicroBatchInfo(2, 2, True))])))
    assert preview.fields[0][3:] == ("0 to 1", "1, 0")


def test_a_long_log_is_thinned_but_keeps_its_spike_and_gaps():
    old_run()
    log_losses(
        [9.0 if n == 12_345 else None if 30_000 < n < 35_000 else 1 + n % 7 / 10 for n in range(50_000)]
    )
    page = reported("out")
    ((before, after),) = page.lines
    assert len(before + after) <= 402
    assert len(page.source) < 60_000
    assert sum(y < 100 for _, y in before + after) == 1
    assert "4,999 value(s) not finite" in page.text


@pytest.mark.parametrize(
    "values", [[2.0], [0, 0], [None], [1e308, -1e308], [5e-324, 1e308], [1e-320, 2e-320]]
)
def test_odd_values_stay_inside_their_chart(values):
    old_run()
    log_losses(values)
    page = reported("out")
    points = [point for line in page.lines for stretch in line for point in stretch]
    assert "damaged" not in page.text
    assert len(points) == sum(one is not None for one in values)
    assert all(0 <= x <= 360 and 0 <= y <= 210 for x, y in points)


def test_of_many_classes_the_matrix_keeps_the_commonest_mistakes():
    old_run(status="finished")
    names = [f"c{number}" for number in range(1000)]
    confusion = {name: {name: 50, names[n - 1]: 1 + 30 * (n == 700)} for n, name in enumerate(names)}
    classes = {name: {"f1": 0.9 - 0.5 * (name == "c700"), "count": 51} for name in names}
    details = {"task": "classification", "classes": classes, "mean": {"f1": 0.9}, "confusion": confusion}
    write("out/scores.json", json.dumps({"format": 1, "val": details}))
    page = reported("out")
    assert page.row("")[:2] == ["c700", "c699"]
    assert page.row("c700")[:2] == ["50", "31"]
    assert len(page.row("c700")) == 16
    assert "The weakest 16 of 1,000" in page.text
    assert len(page.source) < 60_000


def test_the_time_and_the_advice_are_shown_with_whatever_is_known():
    measured = {
        "seconds": {"data_wait": 90, "compute": 30, "other": None},
        "gpu_use": None,
        "memory_bytes": 2.5e9,
    }
    page = reported(old_run(measured=measured, data_wait_share=0.75, advice=["Raise num_workers."]))
    assert page.all("rect", "width") == ["75.00%", "25.00%"]
    assert all(text in page.texts for text in ("Raise num_workers.", " 1 min 30 s", "2.5 GB", "75%"))
    assert "GPU use" not in page.text


def test_several_runs_are_overlaid_and_only_their_differences_listed():
    trained("run.dir=first/out")
    trained("run.dir=second/out", "training.optimizer.lr=0.02")
    assert command("report", "first/out", "second/out", "first/../first/out").out == "Wrote report.html\n"
    page = Page("report.html")
    start = page.rows.index(["", "training.optimizer.lr"])
    assert page.rows[start + 1 : start + 4] == [["first/out", "null"], ["second/out", "0.02"], []]
    assert len(page.lines) == 18
    assert "test/accuracy" in page.text
    accuracy = read_json("second/out/summary.json")["metrics"]["val/accuracy"]
    assert page.row("second/out")[0] == f"{accuracy:.4f}"
    # A setting that the older release did not have is no difference.
    assert "data.on_error" not in reported("first/out", old_run("old")).source.replace("<wbr>", "")
    for runs in ["first/out"], ["first/out", "second/out"]:
        write_report(list(map(Path, runs)), Path("hidden.html"), hide_test=True)
        assert "val/accuracy" in (text := Page("hidden.html").text)
        assert re.findall(r"\btest\b", text) == []


def test_text_stays_text():
    odd = '"><script>alert(1)</script>\ud800'
    write("odd.py", KNOWN.replace('["cat", "dog"]', ascii([odd, "<img src=x>"])))
    trained(*(one.replace("known", "odd") for one in ON_KNOWN), "data.cache_dir=a&lt;b")
    edit("out/summary.json", lambda summary: summary.update(error=odd, advice=[odd], status=odd))
    for page in Page(), reported("out"), reported("out", old_run("a&b")):
        assert {name for name, _ in page.tags}.isdisjoint({"script", "img"})
        assert '"><script>alert(1)</script>\\ud800' in page.texts
        assert "a&lt;b" in page.texts


def test_secrets_are_hidden():
    old_run(error="OSError: https://me:hunter2@host/a?sig=hunter3 refused the key hunter4")
    args = {"api_key": "hunter4", "db": {"password": "hunter5"}, "tokenizer": "gpt2", "max_tokens": 4096}
    mirrors = ["https://me:hun/ter@6@host/x", "https://hunter7@host:8080/y"]
    edit("out/run.json", lambda record: record["settings"]["data"].update(args=args, mirrors=mirrors))
    edit(
        "out/run.json",
        lambda record: record["starts"][0].update(changes=['data.args.token: "hunter8" before']),
    )
    for page in reported("out"), reported("out", old_run("other")):
        assert not re.search("hun|ter@", page.source)
        assert page.row("data.args.tokenizer")[0] == "gpt2"
        assert page.row("data.args.max_tokens")[0] == "4096"
        assert page.row("data.mirrors")[0] == '["https://***@host/x", "https://***@host:8080/y"]'
    assert shown_settings({"url": "http://host/@scope/a"}) == {"url": "http://host/@scope/a"}


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("postgresql://me:p@ss/w@db:5432/x", "postgresql://***@db:5432/x"),
        ("postgresql://me:123/w@db/x", "postgresql://***@db/x"),
        ("postgresql://me:123/@db/x", "postgresql://***@db/x"),
        # A port and a path, which can't be told from that password.
        ("http://host:80/@scope/a", "http://***@scope/a"),
        ("'https://token@host/a' me@host", "'https://***@host/a' me@host"),
        ("mysql://db/x?user=me&password=hunter2&ssl=1", "mysql://db/x?***"),
        ("http://host:80/x?user=a@b&sig=hunter2", "http://***"),
        ("https://me:a?b'c@host/x?sig=hunter2", "https://***@host/x?***"),
        ("Server=db;Pwd=hunter2 was refused", "Server=db;Pwd=*** was refused"),
        ("sqlite:///C:/me@home/mlflow.db", "sqlite:///C:/me@home/mlflow.db"),
    ],
)
def test_logins_are_taken_out_of_addresses(text, shown):
    assert redact(text) == shown


def test_plain_secrets_of_an_older_release_are_hidden_wherever_they_are():
    args = {"credentials": {"pin": 4711}, "headers": ["Authorization: Bearer hunter2"]}
    old_run(error="KeyError: 4711, with hunter2")
    edit("out/run.json", lambda record: record["settings"]["data"].update(args=args))
    page = reported("out")
    assert "KeyError: ***, with ***" in page.texts
    assert page.row("data.args.credentials.pin") == ["***"]
    assert "hunter2" not in page.source


def test_a_run_that_has_not_ended_shows_what_it_has_logged():
    old_run()
    Path("out/summary.json").unlink()
    with Path("out/metrics.jsonl").open("a") as log:
        log.write('{"format": 1, "step": 2')
    text = reported("out").text
    assert "still running, or it was killed" in text
    assert "train/loss 1.2948" in text
    assert "damaged" not in text


@pytest.mark.parametrize(
    "name", ["run.json", "summary.json", "metrics.jsonl", "scores.json", "exhibits.json"]
)
def test_a_damaged_file_is_noted_and_the_rest_is_shown(name):
    old_run(status="finished")
    old_run("other")
    for content in b"\xff\x00{\n", b"[]\n", b'{"format": 2, "step": 1}\n':
        Path("out", name).write_bytes(content)
        for page in reported("out"), reported("out", "other"):
            assert re.search(f"{name} (is damaged|has format 2|has 1 damaged)", page.text)
            assert "val/accuracy" in page.text


def test_values_of_the_wrong_kind_cost_only_their_part():
    old_run(advice=3, measured={"seconds": "soon"}, metrics=[], platform=7)
    seen = {"fields": [], "samples": [{"picture": "https://host/x.png", "label": ""}], "is_stretched": False}
    write("out/exhibits.json", json.dumps({"format": 1, "starts": 1, "batch": seen}))
    page = reported("out")
    assert page.text.count("This part is left out") == 2
    assert len(page.lines) == 5
    assert page.all("img", "src") == []


@pytest.mark.windows
def test_wrong_arguments_are_refused_and_nothing_is_lost():
    old_run("runs/one")
    write("runs/one/report.html", "mine")
    before = contents(".")
    assert "is not a folder" in refusal("report", "runs/one", "runs/none")
    assert f"such as {Path('runs/one')}." in refusal("report", "runs")
    assert "is not a report of Crosstrain's" in refusal("report", "runs/one")
    assert "among a run's own files" in refusal("report", "runs/one", "-o", "runs/one/summary.json")
    assert "is a folder" in refusal("report", "runs/one", "-o", "runs")
    assert "can't be written" in refusal("report", "runs/one", "-o", "runs/one/run.json/page.html")
    assert contents(".") == before
    assert command("report", "runs/one", "-o", "runs/one/report.html").status == 0
    assert "interrupted" in Page("runs/one/report.html").texts


def test_a_report_that_fails_costs_one_warning(monkeypatch, caplog):
    write("out/report.html", "mine")
    monkeypatch.setattr("framework.report.tensorboard.TensorBoardReport.show", lambda *_: 1 / 0)
    monkeypatch.setattr("framework.tasks.builtin.Classification.mistake_losses", lambda *_: 1 / 0)
    assert trained()["status"] == "finished"
    assert Path("out/report.html").read_text() == "mine"
    assert caplog.text.count("report is missing") == 1
    assert "was left alone" in caplog.text


def test_bad_input_leaves_no_report_and_a_crash_leaves_one():
    with pytest.raises(InputError, match="is classification, but"):
        trained(
            f"data.source={own('points')}",
            "model.name=torch.nn:Linear",
            "model.args={in_features: 4, out_features: 1}",
        )
    assert not Path("out").exists()
    halted("step 1 crash")
    assert "KeyError: 'a crash'" in Page().texts
    assert len(Page().all("img", "src")) == 16
    assert not Path("out/tensorboard").exists()


def test_a_failure_after_the_report_is_written_gets_into_it():
    halted("end 26 crash")
    assert "failed" in Page().texts
    assert "finished" not in Page().texts


def test_a_resumed_run_shows_nothing_stale_here_or_in_tensorboard(monkeypatch):
    halted("step 13 SIGTERM")
    earlier = Path("out/exhibits.json").read_bytes()
    trained(HALT)
    left = []
    with monkeypatch.context() as patch:
        files = Path("out/report.html"), Path("out/exhibits.json")
        on_step = "framework.report.console.ConsoleReport.on_step"
        patch.setattr(on_step, lambda *_: left.append(any(file.exists() for file in files)))
        trained(HALT, "training.epochs=3")
    assert left == [False] * 13
    assert len(Page().all("img", "src")) > 16
    Path("out/exhibits.json").write_bytes(earlier)
    assert reported("out").all("img", "src") == []

    # As TensorBoard's server reads it.
    board = EventMultiplexer(tensor_size_guidance={"images": 0}).AddRunsFromDirectory("out").Reload()
    for tag in "batch", "mistakes/val", "mistakes/test":
        (image,) = board.Tensors("tensorboard", tag)
        assert image.step == 39
        assert Image.open(io.BytesIO(image.tensor_proto.string_val[2])).format == "PNG"
    plugin = backend_context.Context(SimpleNamespace(data_provider=MultiplexerDataProvider(board, "out")))
    stored = plugin.hparams_metadata(RequestContext(), "")["tensorboard"][metadata.SESSION_START_INFO_TAG]
    settings = metadata.parse_session_start_info_plugin_data(stored).hparams
    assert settings["training.epochs"].number_value == 3
    assert settings["model.name"].string_value == "mlp"
    assert [one.step for one in board.Tensors("tensorboard", "val/loss")] == [13, 26, 39]


def test_a_mistake_whose_loss_is_not_finite_is_stored_as_strict_json():
    broken = KNOWN.replace("inputs + 0 * self.weight", "inputs + 0 * self.weight + self.spoil()")
    spoil = "def spoil(self):\n            return torch.tensor([0, 0 if self.training else torch.inf])"
    write("known.py", broken.replace("def forward", f"{spoil}\n\n        def forward"))
    trained(*ON_KNOWN, "training.epochs=1")
    assert {(one["loss"], one["confidence"]) for one in mistakes()} == {(None, None)}
    assert "damaged" not in Page().text
