"""`crosstrain check --as windows`. Each worker costs seconds, so a project holds several faults."""

import os
import sys
from collections import namedtuple
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

from framework.cli import main
from framework.loader.tree import batch_differences
from framework.tools import windows_check
from support import crosstrain, write

WINDOWS = "training.platform_settings.windows"
# CIFAR-10, which is absent: no worker starts.
NO_DATA = "data: {mirrors: [], cache_dir: cache}\n"
needs_other_names = pytest.mark.skipif(
    sys.platform != "linux", reason="Windows and macOS can't make names that differ only by case"
)
BASE = """
    import dataclasses, multiprocessing, os, random, threading, time
    import numpy as np
    import torch
    from torch.utils.data import Dataset, IterableDataset

    class Base(Dataset):
        def __len__(self):
            return 24
"""


@pytest.fixture
def check_windows(capsys):
    def run(config, *overrides):
        with pytest.raises(SystemExit) as ended:
            main(["check", str(write("c.yaml", config)), *overrides, "--as", "windows"])
        return ended.value.code, *capsys.readouterr()

    return run


def test_a_sound_project_passes_with_one_worker_for_all_splits():
    code = """
    rng = np.random.default_rng()

    @dataclasses.dataclass
    class Batch:
        fields: dict

    def collate(samples):
        if multiprocessing.parent_process():
            with open("pids.txt", "a", encoding="utf-8") as file:
                print(os.getpid(), file=file)
        return Batch(torch.utils.data.default_collate(samples))

    class Augmented(Base):
        def __getitem__(self, index):
            noise = random.random() + np.random.rand() + rng.random()
            return {"x": torch.rand(3) + noise, "gap": float("nan"), "name": f"sample {index}"}

    class Lazy(Augmented):
        file = None

        def __getitem__(self, index):
            self.file = self.file or open("data/labels.txt", "rb")
            return super().__getitem__(index)

    class Stream(IterableDataset):
        def __iter__(self):
            while True:
                yield {"x": torch.rand(3)}

    def splits(root):
        assert os.listdir(root) == ["labels.txt"]
        return {"train": Augmented(), "val": Stream(), "test": Lazy()}
    """
    write("own.py", BASE + code)
    write("data/labels.txt")
    write("c.yaml", "data: {source: own.py:splits, collate: own.py:collate}\ntraining: {batch_size: 8}")
    done = crosstrain("check", "c.yaml", f"{WINDOWS}.data_root=Q:\\pets", "--as", "windows")
    assert done.returncode == 0
    assert done.stderr == ""
    settings, note, verdict = done.stdout.splitlines()
    assert settings == "Windows would use num_workers: auto, start_method: spawn, data_root: Q:\\pets"
    assert note == "Note: This machine has no Q:\\pets, so the data in data stands in."
    assert verdict.startswith("c.yaml: no faults as Windows.")
    assert verdict.endswith("a spawned worker on the first batches of train/val/test.")
    (worker,) = set(Path("pids.txt").read_text().split())
    assert not psutil.pid_exists(int(worker))
    assert not Path("runs").exists()


@pytest.mark.full
@pytest.mark.windows
def test_globals_that_are_set_after_import_are_named_with_every_other_fault(check_windows):
    write("knobs.py", "SCALE, SENT = dict.fromkeys(range(300), 1.0), 0\nTABLE = None\nUNREAD = 0")
    code = """
    import knobs

    class Scaled(Base):
        def __getitem__(self, index):
            return {"x": torch.ones(2) * knobs.SCALE[0], "id": os.urandom(8).hex(), "y": knobs.SENT}

    class Looked(Base):
        def __getitem__(self, index):
            return knobs.TABLE[index]

    def splits():
        locked = Scaled()
        locked.parts = {"guard": threading.Lock()}
        return {"train": Scaled(), "val": Looked(), "test": locked}

    def model():
        knobs.SCALE, knobs.SENT, knobs.UNREAD = dict.fromkeys(range(900), 255.0), 1, 1
        return torch.nn.Linear(2, 2)

    def callback():
        knobs.TABLE = list(range(300))
        return print
    """
    write("own.py", BASE + code)
    config = (
        "data: {source: own.py:splits}\nmodel: {name: own.py:model}\ncallbacks: [{name: own.py:callback}]"
    )
    status, out, err = check_windows(config, "run.dir=runs/a?b")
    assert status == 2
    for expected in [
        "argument run.dir=runs/a?b: run.dir is a path that Windows refuses",
        "train: a spawned worker's batches differ from the main process's:\n"
        "  batch['x'] at [0, 0] is 255 here and 1 in the worker\n"
        "  knobs.SCALE is a dict of 900 entries here and a dict of 300 entries in the worker.\n",
        "val: loading fails only in a spawned worker:",
        "return knobs.TABLE[index]",
        "here and None in the worker.",
        "dataset.parts['guard'] is of type _thread.lock",
        "4 faults as Windows",
    ]:
        assert expected in err
    assert "UNREAD" not in err
    assert "batch['y']" not in err
    assert "batch['id']" not in err
    assert "Note: train: batch['id'][0], " in out
    assert "changes each time it is loaded, on any system" in out


@pytest.mark.full
def test_with_no_workers_on_windows_their_faults_are_notes(check_windows):
    code = """
    class Stuck(Base):
        def __init__(self):
            self.home = os.getpid()

        def __setstate__(self, state):
            if state["home"] != os.getpid():
                raise RuntimeError("the licence is for one process")

        def __getitem__(self, index):
            return torch.ones(2), 0

    def splits():
        train, test = Stuck(), Stuck()
        train.rows = test.rows = (row for row in range(3))
        return {"train": train, "val": Stuck(), "test": test}
    """
    write("own.py", BASE + code)
    status, out, err = check_windows("data: {source: own.py:splits}", f"{WINDOWS}.num_workers=0")
    assert status == 0
    assert err == ""
    assert "Note: Windows is set to use no workers. If it did, on train and test: can't be sent" in out
    assert "dataset.rows is of type generator" in out
    assert "could not load the dataset (RuntimeError: the licence is for one process)" in out


def test_code_that_fails_anywhere_is_a_fault_with_its_traceback(check_windows):
    write("own.py", "def splits():\n    return 1 / 0")
    status, _, err = check_windows("data: {source: own.py:splits}")
    assert status == 2
    assert "Opening the data fails on this system too" in err
    assert "return 1 / 0" in err


@pytest.mark.parametrize("folder_exists", [False, True])
def test_absent_data_is_not_downloaded(check_windows, folder_exists):
    if folder_exists:
        Path("data").mkdir()
    # A download would say so before it connected.
    status, out, err = check_windows("data: {mirrors: ['http://127.0.0.1:0/'], cache_dir: cache}")
    assert status == 0
    assert err == ""
    assert "Workers and batches were not tried: CIFAR-10 is not in data." in out
    assert Path("data").exists() == folder_exists


def test_a_config_for_windows_alone_says_what_was_not_tried(check_windows):
    write("own.py", "import os\ndef splits(root):\n    os.makedirs(root)")
    config = r"""
        data: {source: own.py:splits, root: 'Q:\data', cache_dir: 'Q:\cache'}
        model: {name: 'Q:\code\net.py:Net'}
    """
    status, out, err = check_windows(config)
    assert status == 0
    assert err == ""
    assert r"Workers and batches were not tried: this machine has no Q:\data." in out
    assert r"c.yaml:2: model.name is Q:\code\net.py, which this machine lacks" in out
    assert set(os.listdir()) <= {"c.yaml", "own.py", "__pycache__"}  # noqa: PTH208


def test_each_linux_path_is_a_fault_with_its_line(check_windows):
    config = """
        data: {root: /mnt/pets, cache_dir: /var/cache/pets, mirrors: []}
        model: {weights: /home/me/best.pt}
        task: {name: /home/me/task.py:Task, args: {vocab: [/mnt/words.txt], group: /images/train}}
        run: {dir: /mnt/runs}
    """
    status, _, err = check_windows(config)
    keys = (
        "1: data.root",
        "1: data.cache_dir",
        "2: model.weights",
        "4: run.dir",
        "3: task.name",
        "3: task.args.vocab.0",
    )
    assert status == 2
    assert [line.partition(" is /")[0] for line in err.splitlines()[:-1]] == [f"c.yaml:{key}" for key in keys]
    assert f"Set {WINDOWS}.data_root" in err
    assert check_windows(NO_DATA, "data.root=/mnt/pets", f"{WINDOWS}.data_root=Q:/pets")[0] == 0


def test_a_path_in_another_case_than_the_disks_is_a_fault(check_windows):
    write("Weights/best.pt")
    write("code/Net.py", "import torch\nNet = torch.nn.Identity")
    status, _, err = check_windows(NO_DATA, "model.name=code/net.py:Net", "model.weights=weights/best.pt")
    assert status == 2
    assert "2 faults" in err
    assert "Write Weights/best.pt." in err
    assert "Write code/Net.py." in err


@needs_other_names
def test_names_on_disk_are_grouped_and_tools_folders_are_passed_over(check_windows):
    for name in "aux.py", "notes.", "data/train/Cat/1.jpg", "data/train/cat/1.jpg":
        write(name)
    for name in ".git/a:b", "env/pyvenv.cfg", "env/lib/con", "src/__pycache__/nul":
        write(name)
    for number in range(20):
        write(f"data/train/dog/12:{number:02}.jpg")
    Path("data/train/again").symlink_to("..")
    status, _, err = check_windows(NO_DATA)
    assert status == 2
    assert "3 faults" in err
    for expected in "'aux.py' names the device", "'notes.' ends with a dot", "data/train/: 'Cat' and 'cat'":
        assert expected in err
    assert err.count("has ':' in it") == 5
    assert "and 15 more" in err
    assert "'a:b'" not in err
    assert "'con'" not in err
    assert "'nul'" not in err


@pytest.mark.parametrize(("letters", "status"), [(9, 0), (10, 2)])
def test_a_paths_length_is_counted_from_the_windows_data_root(check_windows, letters, status):
    write(f"data/train/{'x' * letters}")
    root = "Q:/" + "r" * 240
    found, _, err = check_windows(NO_DATA, f"{WINDOWS}.data_root={root}")
    assert found == status
    assert ("over the 259 characters" in err) == bool(status)


def test_a_large_tree_is_read_in_part_and_that_is_said(check_windows, monkeypatch):
    monkeypatch.setattr(windows_check, "MAX_NAMES", 20)
    monkeypatch.setattr(windows_check, "MAX_NAMES_PER_FOLDER", 8)
    for number in range(60):
        write(f"data/class{number % 5}/{number}.jpg")
    status, out, _ = check_windows(NO_DATA)
    assert status == 0
    assert "data is large: only 21 names were read" in out


def test_unix_only_code_is_found_unless_it_is_guarded(check_windows):
    write("deploy.py", "import pwd")
    write("only_unix.py", "import grp")
    write("helpers/__init__.py", "from . import locks")
    write("helpers/locks.py", "import os\nimport fcntl\nCPUS = len(os.sched_getaffinity(0))")
    code = """
        import contextlib, multiprocessing, os, sys
        import helpers
        try:
            import resource
        except ImportError:
            resource = None
        with contextlib.suppress(ImportError):
            import termios
        if sys.platform != "win32":
            import only_unix
        user = os.getuid() if hasattr(os, "getuid") else 0

        def careful():
            if os.name == "nt":
                return
            os.fork()

        def model():
            multiprocessing.get_context("fork")
    """
    write("own.py", code)
    status, out, err = check_windows(NO_DATA, "model.name=own.py:model")
    assert status == 2
    assert [line.partition(",")[0] for line in err.splitlines()[:-1]] == [
        "helpers/locks.py:2: Windows has no fcntl",
        "helpers/locks.py:3: Windows has no os.sched_getaffinity",
    ]
    assert out.count("Windows has no") == 1
    assert 'Note: own.py:19: Windows has no "fork" start method' in out


def test_other_branches_guard_nothing_and_habits_are_noted(check_windows):
    code = """
        import glob, os, sys
        from pathlib import Path
        if sys.platform == "win32":
            def cores():
                return 1
        import fcntl
        if "FAST" in os.environ:
            CPUS = len(os.sched_getaffinity(0)) or 1

        def model():
            open("a", "rb"), open("a", encoding="utf-8"), Path("a").read_text("utf-8"), "a b".split(" ")
            labels = [file.split("/")[-2] for file in glob.glob("/data/pets/*/*")]
            return open("names.txt").read(), Path("names.txt").read_text()
    """
    write("own.py", code)
    status, out, err = check_windows(NO_DATA, "model.name=own.py:model", "run.compile=true")
    assert status == 2
    assert err.startswith("own.py:6: Windows has no fcntl")
    assert [line[6:40] for line in out.splitlines() if "own.py" in line] == [
        "own.py:8: Windows has no os.sched_",
        "own.py:12: Windows parts its paths",
        "own.py:12: Windows has no folder /",
        "own.py:13: Windows takes this text",
    ]
    assert "run.compile needs" in out


def test_another_system_is_refused(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["check", "quickstart", "--as", "linux"])
    assert "--as linux: only Windows can be rehearsed" in capsys.readouterr().err


@dataclass(slots=True)
class Slotted:
    value: object


Pair = namedtuple("Pair", "inputs labels")


@pytest.mark.parametrize(
    ("make", "place"),
    [
        (lambda n: torch.tensor([float("nan"), n], dtype=torch.bfloat16), "batch"),
        (lambda n: torch.tensor(n), "batch"),
        (lambda n: torch.tensor([0.0, n]).to_sparse(), "batch.values()"),
        (lambda n: np.array([np.nan, n]), "batch"),
        (lambda n: np.array(["a", str(n)]), "batch"),
        (lambda n: np.array([None, n], object), "batch.tolist()[1]"),
        (lambda n: [np.float32("nan"), float("nan"), np.int64(n)], "batch[2]"),
        (lambda n: Pair(object(), Slotted({"y": n})), "batch[1].value['y']"),
        (lambda n: [Image.new("L", (2, 2), n)], "batch[0]"),
        (lambda n: {"file": Path(str(n))}, "batch['file']"),
        (lambda n: {"tags": {"a", str(n)}}, "batch['tags']"),
        (lambda n: torch.zeros(n), "batch"),
        (lambda n: [0] * n, "batch"),
    ],
)
def test_batches_of_any_kind_are_compared(make, place):
    assert batch_differences([make(1)], [make(1)]) == {}
    assert list(batch_differences([make(1)], [make(2)])) == [place]
