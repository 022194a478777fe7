"""`data.group` and `data.folds`: which samples go to which split."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from data_support import listing_of
from framework import load_config
from framework.config.load import reject_unused_settings
from framework.data.groups import divide, in_share, linked
from framework.data.splits import RecordedData, RecordedSplit
from framework.host.errors import InputError
from framework.runs.loaders import source_of
from support import config_of, quick_config, run, write
from using import command, refusal

GROUP = r"data.group=(p\d+)_"
FOLDER = "data.source=folder", "data.root=scans", "data.image_size=8", "data.val_fraction=null"
OWN = """
    import torch

    class Texts:
        def __init__(self):
            self.texts, self.targets = [f"text {n}" for n in range(40)], [int(n < 10) for n in range(40)]
        def __len__(self):
            return 40
        def __getitem__(self, index):
            return torch.tensor([float(index)]), self.targets[index]

    def texts():
        return {"train": Texts()}

    def tensors():
        rows = torch.arange(40.0)
        return {"train": torch.utils.data.TensorDataset(rows[:, None], (rows < 10).long())}

    def with_val():
        return {"train": Texts(), "val": Texts()}
"""


def scan(patient, number, root="scans"):
    path = Path(root, "well" if patient % 3 else "sick", f"p{patient}_{number}.png")
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng([patient, number]).integers(0, 256, (4, 4, 3), np.uint8)
    Image.fromarray(pixels).save(path)
    return path


def scans(patients=range(30), root="scans"):
    return [scan(patient, number, root) for patient in patients for number in range(1 + patient % 4)]


def opened(*overrides, **options):
    return source_of(config_of(*FOLDER, *overrides), **options)


def files_in(source):
    return {name: {Path(one.name(i)).stem for i in range(len(one))} for name, one in source.splits.items()}


def patients_in(source):
    return {name: {int(one[1:].split("_")[0]) for one in files} for name, files in files_in(source).items()}


def recorded(source):
    RecordedSplit.of(source.record.finder, source.record.splits, None).save(Path())
    return RecordedData(split=RecordedSplit.read(Path()))


def test_groups_stay_together_in_stratified_splits_near_their_fractions():
    total, tests = len(scans()), set()
    for seed in range(4):
        source = opened(GROUP, f"seed={seed}", "data.val_fraction=0.2")
        patients = patients_in(source)
        assert sum(map(len, patients.values())) == 30
        for name, fraction in ("val", 0.2), ("test", 0.1):
            dataset = source.splits[name]
            assert abs(len(dataset) - fraction * total) <= 2
            assert set(dataset.targets) == {0, 1}
            assert len(set(dataset.groups[dataset.rows])) == len(patients[name])
        tests.add(frozenset(patients["test"]))
    assert len(tests) > 1


def test_duplicates_link_groups_through_one_another():
    scans()
    for patient in range(6):
        shutil.copy(scan(patient, 8), scan(patient + 1, 9))
    for fold in range(3):
        patients = patients_in(opened(GROUP, "data.folds=3", f"data.fold={fold}"))
        assert any(set(range(7)) <= one for one in patients.values())
    chain = np.random.default_rng(0).permutation(501)
    assert not linked(chain[np.arange(1000) // 2], (np.arange(1000) + 1) // 2).any()


@pytest.mark.parametrize("group", [[], [GROUP]])
def test_each_sample_outside_the_one_test_set_is_in_one_fold(group):
    every = {path.stem for path in scans()}
    folds = [files_in(opened(*group, "data.folds=4", f"data.fold={fold}")) for fold in range(4)]
    test = files_in(opened(*group))["test"]
    assert all(one["test"] == test and one["train"] == every - test - one["val"] for one in folds)
    assert sorted(name for one in folds for name in one["val"]) == sorted(every - test)
    assert np.ptp([len(one["val"]) for one in folds]) <= 2


def test_a_given_val_split_joins_the_folds():
    every = {path.stem for path in scans(range(12), "scans/train") + scans(range(12, 18), "scans/val")}
    sources = [opened(GROUP, "data.folds=2", f"data.fold={fold}") for fold in range(2)]
    assert list(sources[0].splits) == ["train", "val"]
    assert sorted(name for one in sources for name in files_in(one)["val"]) == sorted(every)
    val = sources[0].splits["val"]
    assert all(val.classes[val[i][1]] == Path(val.name(i)).parent.name for i in range(len(val)))


def test_given_arrays_join_the_folds_with_their_labels():
    x = np.arange(30, dtype=np.float32)[:, None]
    y = np.arange(30) % 2
    np.savez("a.npz", x_train=x[:20], y_train=y[:20], x_val=x[20:], y_val=y[20:])
    train = source_of(config_of("data.source=arrays", "data.root=a.npz", "data.folds=3")).splits["train"]
    rows = np.array([25, 3, 20, 19, 29])
    assert np.array_equal(train.inputs[rows], x[rows])
    assert np.array_equal(train.labels, y)
    assert np.array_equal(train.inputs[rows[:1]], x[25:26])

    x[[3, 29]] = np.nan
    np.savez("b.npz", x_train=x[:20], y_train=y[:20], x_val=x[20:], y_val=y[20:])
    joined = listing_of("arrays", "b.npz", folds=3, on_error="skip").splits["train"].inputs
    assert joined.read_with_errors(rows)[1].keys() == {1, 4}


def test_folds_are_stratified_and_never_move():
    rows = np.arange(3000)
    folds = divide(rows, (rows < 10).astype(int), [0.2] * 5, 0)
    assert np.bincount(folds[:10]).tolist() == [2] * 5
    assert np.bincount(folds).tolist() == [600] * 5
    folds = divide(rows[:100], rows[:100, None].astype(np.float32) ** 2, [0.2] * 5, 0)
    assert np.bincount(folds[90:]).tolist() == [2] * 5
    # Classes that are smaller than the number of folds.
    assert np.bincount(divide(rows[:100], rows[:100] // 2, [0.2] * 5, 0)).tolist() == [20] * 5
    folds = divide(rows[:24] // 2, rows[:24] % 3, [1 / 3] * 3, 7)
    assert folds[::2].tolist() == [1, 0, 0, 0, 1, 1, 2, 0, 1, 2, 2, 2]


def test_a_patient_with_the_only_scan_of_a_class_is_trained_on():
    for seed in range(300):
        random = np.random.default_rng(seed)
        groups = np.repeat(np.arange(12), random.integers(1, 30, 12))
        labels = random.choice(3, len(groups), p=[0.85, 0.14, 0.01])
        assert set(labels[~in_share("test", 0.2, seed, groups, labels)]) == set(labels)


@pytest.mark.parametrize("name", ["texts", "tensors"])
def test_folds_of_a_users_dataset(name):
    write("own.py", OWN)
    config = f"data.source=own.py:{name}", "data.folds=5"
    folds = [source_of(config_of(*config, f"data.fold={fold}")).splits["val"].indices for fold in range(5)]
    assert sorted(row for one in folds for row in one) == list(range(40))
    assert [sum(row < 10 for row in one) for one in folds] == [2] * 5


def test_new_scans_follow_their_patient_in_a_resume():
    scans()
    record = recorded(before := opened(GROUP))
    gone = min(patients_in(before)["train"])
    for path in Path("scans").glob(f"*/p{gone}_*"):
        path.unlink()
    for patient in range(50):
        scan(patient, 7)
    after = opened(GROUP, recorded=record)
    assert all(patients <= patients_in(after)[name] for name, patients in patients_in(before).items())
    assert sum(map(len, patients_in(after).values())) == 50
    scored = record.split.apply(after.record.finder)
    assert len(scored["test"].rows) == len(before.splits["test"])


def test_a_test_scan_that_turns_out_to_be_a_trained_patients_leaves_the_test_set(caplog):
    scans()
    record = recorded(before := opened(GROUP))
    name, trained = min(files_in(before)["test"]), min(patients_in(before)["train"])
    path = next(Path("scans").glob(f"*/{name}.png"))
    path.rename(path.with_stem(f"p{trained}_99"))
    assert f"p{trained}_99" in files_in(opened(GROUP, recorded=record))["train"]
    assert "1 held-out samples now share a group" in caplog.text


@pytest.mark.parametrize("pattern", [r"[^/]+/(p\d{1,3})_", r"^[a-z]+/(\w+): #"])
def test_an_expression_as_an_argument_needs_no_quotes(pattern):
    assert config_of(f"data.group={pattern}").data.group == pattern
    assert config_of(f"data.group='{pattern}'").data.group == pattern


def test_given_splits_that_share_a_group_are_refused():
    scans(range(6), "scans/train"), scans(range(6, 9), "scans/test"), scan(4, 9, "scans/test")
    with pytest.raises(InputError, match=r'"p4" is in both train and test: see .*p4_0.png and .*p4_9.png'):
        opened(GROUP)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([r"data.group=p\d+"], "captures nothing"),
        (["data.group=(p"], "not a regular expression"),
        ([r"data.group=(p[1-9])_"], "finds no group in sick/p0_0.png"),
        (["data.group=(sick|well)"], "too few groups"),
        ([GROUP, "data.folds=9"], "data.folds is 9, but .* is 4"),
        ([GROUP, "data.source=digits"], "digits has no paths or columns"),
        (["data.source=own.py:with_val", "data.image_size=null", "data.folds=2"], "returns one too"),
    ],
)
def test_mistakes(overrides, message):
    scans(range(6)), write("own.py", OWN)
    with pytest.raises(InputError, match=message):
        opened(*overrides)


@pytest.mark.parametrize("settings", ["{fold: 1}", "{folds: 5, val_fraction: 0.2}"])
def test_settings_that_folds_leave_without_effect(settings):
    write("c.yaml", f"data: {settings}")
    with pytest.raises(InputError, match="has no effect"):
        reject_unused_settings(load_config("c.yaml"))


TABLE = "data.source=table", "data.root=t.csv", "data.args.target=y", "data.group=patient"


def visits(patient_of=lambda row: row // 4, count=120, x_of=lambda row: row / 7):
    rows = (f"p{patient_of(row)},{x_of(row)},{'ab'[row % 2]}" for row in range(count))
    write("t.csv", "\n".join(["patient,x,y", *rows]))


def test_evaluate_scores_no_new_row_of_a_trained_patient_even_among_equal_rows():
    visits(x_of=lambda row: row % 3)
    summary = run(*TABLE, "training.epochs=1")
    visits(lambda row: row // 4 % 30, 240, lambda row: row % 3)
    scores = command("evaluate", summary["run_dir"], "--json").json
    # Each patient's rows are there twice.
    assert scores["metrics"]["test/count"] == 2 * summary["metrics"]["test/count"]
    assert scores["metrics"]["test/loss"] == pytest.approx(summary["metrics"]["test/loss"])
    assert not scores["same_data"]


def test_a_changed_group_column_is_noticed():
    visits()
    settings = *TABLE, "run.dir=out", "training.epochs=1"
    run(*settings)
    visits(lambda row: row // 8)
    assert "the groups differ" in refusal("train", quick_config(), *settings, "training.epochs=2", "--resume")
    assert "now share a group" in command("evaluate", "out").err
