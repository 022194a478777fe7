import pickle
import re
from collections import Counter
from pathlib import Path

import pytest
from PIL import Image

from benchmarks import harness
from benchmarks.__main__ import main
from benchmarks.races import accuracy
from benchmarks.results import Row, figure
from support import ROOT, fake_cifar, python, read_json


def test_ratios_are_taken_within_rounds_and_judged_by_their_median():
    row = Row("Work", "peer", "s", [2, 30, 8], [1, 10, 2], ("at least", 3))
    assert row.cells()[2:] == ["8.00 s", "2.00 s", "3.00 (2.00 to 4.00)", "at least 3", row.verdict]
    assert row.verdict == "yes (met in 2 of 3 rounds)"
    assert Row("", "", "s", [3], [1], ("over", 3)).verdict == "no"
    assert Row("", "", "s", [1], [30], ("at least", 25), sooner=True).verdict == "yes"
    assert Row("", "", "s", [1], [30], ("at least", 25), sooner=True, fault="why").verdict == "no: why"
    assert Row("", "peer", fault="install it").verdict == "not run: install it"
    assert [figure(one) for one in (0.01234, 99.96, 161_499)] == ["0.0123", "100", "161,000"]


def test_each_side_goes_first_in_turn():
    assert "".join(harness.rotations("abc", 4)) == "abc" + "bca" + "cab" + "abc"


def test_short_turns_follow_every_other_side_and_give_a_median_a_round():
    order, times = [], iter([1, 90, 2] * 4)
    sides = {
        name: lambda name=name: order.append(name) or (next(times) if name == "a" else 5) for name in "abc"
    }
    assert harness.medians_of_turns(sides, 4, 3) == {"a": [2] * 4, "b": [5] * 4, "c": [5] * 4}
    assert all(pair in "".join(order) for pair in ("ab", "ac", "ba", "bc", "ca", "cb"))


def test_sides_with_other_batches_are_refused():
    with pytest.raises(harness.RaceError, match="peer: 1 of a"):
        harness.same_batches({"ours": Counter("aa"), "peer": Counter("a")})


def test_work_done_ahead_counts_in_the_turn(monkeypatch):
    windows = iter([0.1, 0.03, 0.001])
    monkeypatch.setattr(harness, "_cpu_seconds_in", lambda *_: next(windows))
    assert harness.until_quiet(list)() >= harness.WINDOW_SECONDS + 0.03
    assert not list(windows)


def test_the_plain_script_has_our_allocator_settings(tmp_path, monkeypatch):
    script = "import os; print(os.environ['MALLOC_MMAP_THRESHOLD_'], os.environ['MALLOC_TRIM_THRESHOLD_'])"
    (tmp_path / "told.py").write_text(script)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    for name in accuracy.ALLOCATOR:
        monkeypatch.delenv(name, raising=False)
    assert accuracy._timed("told")[1].split() == ["33554432", "536870912"]


@pytest.fixture
def cifar(tmp_path):
    fake_cifar("data")
    # torchvision needs the keys as text.
    for file in (tmp_path / "data").glob("*/*_batch*"):
        batch = pickle.loads(file.read_bytes())
        file.write_bytes(pickle.dumps({key.decode(): value for key, value in batch.items()}))


@pytest.mark.full
@pytest.mark.usefixtures("cifar")
def test_the_sides_of_the_resnet_race_train_the_same_model():
    assert main(["resnet", "--quick", "--data=data", "--out=out.json"]) == 0
    race = read_json("out.json")["races"]["resnet"]
    assert "11,173,962 weights, and last features of torch.float32 [4, 512, 4, 4]" in race["notes"][0]
    assert len(race["rows"][0]["theirs"]) == 1


@pytest.mark.usefixtures("cifar")
def test_a_race_is_kept_when_a_later_one_fails(tmp_path, capsys):
    (tmp_path / "empty").mkdir()
    assert main(["cifar", "photos", "--quick", "--data=data", "--photos=empty", "--out=out.json"]) == 1
    races, printed = read_json("out.json")["races"], capsys.readouterr().out
    row, unkept = races["cifar"]["rows"]
    assert unkept["theirs"] == row["theirs"]
    assert unkept["target"] is None
    assert f"| {figure(row['ours'][0] / row['theirs'][0])} | at least 50 |" in printed
    assert "1 of torch.float32 [100, 3, 32, 32] and torch.int64 [100]" in printed
    assert "not run: it failed" in printed
    assert "holds no JPEG files" in races["photos"]["notes"][0]


@pytest.mark.full
@pytest.mark.parametrize("race", ["shards", "s3", "resume", "index"])
def test_the_races_of_shards_run_or_say_what_they_lack(race):
    Path("photos").mkdir()
    for number in range(4):
        Image.effect_noise((80, 60), 9 + number).convert("RGB").save(f"photos/{number}.jpg")
    assert main([race, "--quick", "--photos=photos", "--out=out.json"]) == 0
    assert all(row["ours"] or row["fault"] for row in read_json("out.json")["races"][race]["rows"])


@pytest.mark.full
def test_the_script_that_times_the_checks_still_finds_them():
    done = python(ROOT / "benchmarks" / "split_cost.py", "data", "checks")
    assert done.returncode == 0, done.stderr
    assert re.search(r"quickstart.yaml: [1-9]\d* checks in", done.stdout)


@pytest.mark.full
@pytest.mark.parametrize("script", ["measuring_cost", "checkpoint_cost"])
def test_the_scripts_that_time_private_methods_still_find_them(script):
    done = python(ROOT / "benchmarks" / f"{script}.py", "data", "quickstart")
    assert done.returncode == 0, done.stderr
    assert re.match(r"quickstart: [1-9]\d* (steps|saves) .* \d+\.\d\d%", done.stdout)
