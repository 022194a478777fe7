"""Reading shards from a real S3 server, through the cache."""
# ruff: noqa: F811 - the fixtures are imported

import itertools
import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from framework.data.shards import remote
from framework.data.shards.cache import ChunkCache
from framework.data.shards.storage import open_storage
from framework.host.errors import Interrupted, SettingError, StorageError
from framework.host.processes import StopSignals, kill_with_children, signal_main_thread
from s3_support import SECRET, needs_weed, proxy, server  # noqa: F401
from support import (
    HALT,
    PROJECT,
    assert_same_run,
    contents,
    halted,
    quick_config,
    read_json,
    run,
    signal_group,
    start,
    wait_for,
    write,
)
from using import command, photos, refusal

pytestmark = needs_weed
SIZE = 100_000
CONTENT = {name: random.Random(name).randbytes(SIZE) for name in ("a.tar", "b c+%é.tar", "more/c.tar")}


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(remote, "CHUNK_BYTES", 30_000)
    monkeypatch.setattr(remote, "EARLY_BYTES", 0)
    monkeypatch.setattr(remote, "PATIENCE_IF_REFUSED", 0.1)


@pytest.fixture
def root(server):
    for name, content in (CONTENT | {".hidden/d.tar": b"x", "$RECYCLE.BIN/e.tar": b"x"}).items():
        Path("shards", name).parent.mkdir(parents=True, exist_ok=True)
        Path("shards", name).write_bytes(content)
    return server.upload("shards")


def opened(root, limit=None):
    storage = open_storage(root, Path("cache"), limit)
    return storage, storage.files()


def whole(shards):
    return [(shard, 0, shard.size) for shard in shards]


def check_reads(storage, shards, count=20):
    rng = random.Random(0)
    ranges = [(rng.choice(shards), rng.randrange(SIZE - 9000), rng.randrange(9000)) for _ in range(count)]
    ranges += [(shards[0], 5, 0), (shards[0], SIZE - 1, 1)]
    assert storage.read(ranges) == [CONTENT[shard.name][at : at + size] for shard, at, size in ranges]


def cached():
    return sum(path.stat().st_size for path in Path("cache").rglob("*-*"))


def settle():
    wait_for(lambda: not any(thread.name == "shards" for thread in threading.enumerate()))


@pytest.mark.parametrize("place", ["folder", "file", "s3"])
@pytest.mark.parametrize("limit", [None, "70kB", "0B"])
def test_every_place_and_limit_gives_the_same_bytes(root, place, limit):
    root = {"folder": "shards", "file": f"file://{Path('shards').absolute().as_posix()}", "s3": f"{root}/"}[
        place
    ]
    storage, shards = opened(root, limit)
    assert [(shard.name, shard.size) for shard in shards] == [(name, SIZE) for name in CONTENT]
    storage.will_read(whole(shards))
    check_reads(storage, shards)
    with storage.open(shards[0]) as file:
        assert file.seek(-10, os.SEEK_END) == SIZE - 10
        assert file.read(99) == CONTENT["a.tar"][-10:]
        file.seek(7)
        assert file.read() == CONTENT["a.tar"][7:]
    settle()
    assert cached() == ({None: 3 * SIZE, "70kB": 60_000, "0B": 0}[limit] if place != "folder" else 0)


def test_what_is_announced_is_fetched_ahead_and_once(root, proxy):
    proxy.latency, proxy.bytes_per_second = 0.03, 2e6
    jobs = [opened(root) for _ in range(3)]
    jobs[0][0].will_read(whole(jobs[0][1]))
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda job: check_reads(*job), jobs))
    settle()
    assert sum(proxy.sent) == cached() == 3 * SIZE


def test_only_the_first_reads_do_not_wait_for_their_chunks(root, proxy, monkeypatch):
    monkeypatch.setattr(remote, "_THREADS", 0)
    monkeypatch.setattr(remote, "EARLY_BYTES", 2500)
    storage, shards = opened(root)
    # As for an index.
    storage.read(whole(shards[2:]))
    storage.will_read(whole(shards))
    for at in range(0, 4000, 1000):
        assert storage.read([(shards[0], at, 1000)]) == [CONTENT["a.tar"][at : at + 1000]]
    assert proxy.sent == [SIZE, 1000, 1000, 30_000]


def test_the_oldest_shard_makes_room_and_ranks_share_the_limit(root, proxy, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    storage, shards = opened(root, "200kB")
    for first, size in (0, SIZE), (1, 2 * SIZE), (2, 2 * SIZE):
        storage.will_read(whole(shards[first:]))
        settle()
        assert cached() == size
    check_reads(storage, shards[1:])
    assert sum(proxy.sent) == 3 * SIZE


def test_a_reader_finishes_what_a_killed_job_left_half_written(root, proxy, monkeypatch):
    storage, shards = opened(root)
    with monkeypatch.context() as killed:
        killed.setattr(remote, "_THREADS", 0)
        storage.will_read(whole(shards))
    for path in Path("cache").rglob("*.wanted"):
        path.write_bytes(b"half")
    assert storage.read(whole(shards)) == list(CONTENT.values())
    assert sum(proxy.sent) == cached() == 3 * SIZE


def test_a_chunk_that_is_evicted_while_it_is_fetched_does_not_come_back():
    cache = ChunkCache(Path("cache"), 4)
    first, second = (f"{digit * 32}-4" for digit in "ab")
    assert cache.reserve([first]) == [first]
    cache.fill(first, lambda: cache.reserve([second]) and b"data")
    assert [path.name for path in Path("cache").glob("*-*")] == [f"{second}.wanted"]


def test_the_cache_removes_no_file_but_its_own(root):
    others = "part-900000.npy", "read-me.txt"
    for name in others:
        write(f"cache/chunks/{name}", "mine")
    storage, shards = opened(root, "70kB")
    storage.will_read(whole(shards))
    settle()
    assert [Path("cache/chunks", name).read_text().strip() for name in others] == ["mine", "mine"]


@pytest.mark.full_after_first
@pytest.mark.parametrize(
    "method", [one for one in multiprocessing.get_all_start_methods() if one != "forkserver"]
)
def test_a_child_reads_while_its_parent_fetches(root, proxy, method):
    storage, shards = opened(root, "150kB")
    proxy.latency = 0.05
    storage.will_read(whole(shards))
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert pool.apply_async(storage.read, [whole(shards)]).get(60) == list(CONTENT.values())
    check_reads(storage, shards)


@pytest.mark.full_after_first
@pytest.mark.parametrize("fault", [500, 503, 429, "drop", "cut"])
def test_a_failing_server_is_retried(root, proxy, fault):
    proxy.faults = iter([fault] * 2)
    storage, shards = opened(root)
    assert len(shards) == 3
    proxy.faults = itertools.cycle([fault, None, None])
    check_reads(storage, shards)


def test_a_long_outage_is_named_and_a_signal_ends_the_wait(root, proxy, monkeypatch, caplog):
    storage, shards = opened(root)
    proxy.faults = itertools.repeat(503)
    monkeypatch.setattr(remote, "_SECONDS_BEFORE_WARNING", 0)
    # The threads that fetch ahead must not keep the reader waiting in silence.
    storage.will_read(whole(shards))

    def stop():
        wait_for(lambda: "Trying again for up to 300 s" in caplog.text)
        signal_main_thread(signal.SIGINT)

    with StopSignals():
        threading.Thread(target=stop, daemon=True).start()
        with pytest.raises(Interrupted):
            check_reads(storage, shards, 1)
    monkeypatch.setattr(remote, "PATIENCE", 0.1)
    for action in storage.files, lambda: check_reads(storage, shards, 1):
        with pytest.raises(StorageError, match=f"{root}: the server fails"):
            action()
    proxy.faults = iter(())
    settle()


@pytest.mark.full
def test_a_restart_of_the_server_is_outlasted(root, server):
    storage, shards = opened(root)
    server.kill()
    server.start()
    # Eager readers meet every stage of the start.
    with ThreadPoolExecutor() as threads, pytest.MonkeyPatch.context() as patch:
        patch.setattr(remote, "PATIENCE_IF_REFUSED", 15)
        listed = threads.submit(opened, root)
        check_reads(storage, shards)
        assert listed.result()[1] == shards
    server.wait()


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (None, "(is missing|can't be read)"),
        (bytes(SIZE), "has changed"),
        (bytes(SIZE - 1), "has been cut short, to 99,999 of 100,000 bytes"),
        (bytes(10), "has been cut short, to 10 of"),
    ],
    ids=["missing", "changed", "short", "shorter than the offset"],
)
def test_a_shard_that_is_no_longer_as_listed_is_named(root, server, is_remote, content, problem):
    os.utime("shards/a.tar", (0, 0))
    storage, shards = opened(root if is_remote else "shards")
    if content:
        server.put(f"{root}/a.tar", content)
        Path("shards/a.tar").write_bytes(content)
    else:
        server.remove(f"{root}/a.tar")
        Path("shards/a.tar").unlink()
    storage.will_read(whole(shards))
    with pytest.raises(StorageError, match=f"a.tar: {problem}"):
        storage.read([(shards[1], 0, 10), (shards[0], 50_000, 10)])
    settle()


def test_a_new_version_is_not_served_from_the_cache(root, server):
    storage, shards = opened(root)
    storage.will_read(whole(shards))
    settle()
    server.put(f"{root}/a.tar", bytes(SIZE))
    storage, shards = opened(root)
    assert storage.read(whole(shards[:1])) == [bytes(SIZE)]


@pytest.mark.parametrize(
    ("address", "variables", "way_out"),
    [
        ("s3://no-bucket/shards", {}, "Check the address"),
        ("{}/nothing", {}, "Name the shards' folder"),
        ("{}/a.tar", {}, "Name the shards' folder"),
        ("{}/*.tar", {}, "Name the shards' folder"),
        ("s3://", {}, "Check the address"),
        (f"s3://key:{SECRET}@bucket/shards", {}, "holds a login"),
        ("s4://bucket", {}, "fsspec can't open"),
        ("{}", {"AWS_SECRET_ACCESS_KEY": f"{SECRET}4"}, "Check AWS_ACCESS_KEY_ID"),
        ("{}", {"AWS_ACCESS_KEY_ID": "unknown"}, "Check AWS_ACCESS_KEY_ID"),
        ("{}", {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "Check AWS_ACCESS_KEY_ID"),
        ("{}", {"AWS_PROFILE": "unknown"}, "AWS_PROFILE"),
    ],
)
def test_a_wrong_address_or_login_fails_at_once(root, monkeypatch, address, variables, way_out):
    # A retry would end in a StorageError.
    monkeypatch.setattr(remote, "PATIENCE", 0)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SettingError, match=way_out) as raised:
        opened(address.format(root))
    assert SECRET not in str(raised.value)


def test_without_s3fs_the_message_says_what_to_install(root, monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.setattr(sys.modules["fsspec.registry"], "registry", {})
    with pytest.raises(SettingError, match="pip install s3fs"):
        opened(root)


# Whole runs
ON_SHARDS = "data.source=shards", "data.image_size=8", "training.batch_size=8", "run.checkpoint_every_steps=2"


@pytest.fixture
def packed(server):
    """The address of a copy of shards/, and the overrides for it with a cache a fifth of its size."""
    photos(count=40)
    assert command("pack", "photos", "shards", "--samples", 6).status == 0
    size = sum(path.stat().st_size for path in Path("shards").glob("*.tar"))
    root = server.upload("shards")
    yield root, (*ON_SHARDS, f"data.root={root}", f"data.cache_limit={size // 5}B")
    settle()


def workers(count):
    return [
        f"training.platform_settings.{name}.num_workers={count}" for name in ("linux", "windows", "macos")
    ]


def mishaps(*plan):
    return (
        f"callbacks=[{{name: '{(PROJECT / 'fragile.py').as_posix()}:Mishaps', args: {{plan: {list(plan)}}}}}]"
    )


@pytest.mark.full_after_first
@pytest.mark.parametrize(("count", "has_index"), [(0, True), (2, False)])
def test_a_run_from_a_faulty_server_equals_one_from_a_folder(packed, server, proxy, count, has_index):
    root, on_s3 = packed
    if not has_index:
        server.remove(f"{root}/index.npz")
    local = run(*ON_SHARDS, "data.root=shards")
    proxy.latency, proxy.faults = 0.005, itertools.cycle([None] * 9 + [503] + [None] * 9 + ["cut"])
    summary = run(*on_s3, *workers(count), "task.name=auto")
    assert_same_run(local, summary)
    settle()
    size = sum(path.stat().st_size for path in Path("cache/chunks").glob("*-*"))
    assert 0 < size <= int(on_s3[-1].partition("=")[2][:-1])
    assert command("evaluate", summary["run_dir"]).status == 0
    assert not any(SECRET.encode() in one for one in contents(".").values() if one is not True)


@pytest.mark.full
def test_a_run_moves_from_a_folder_to_the_server(packed):
    local = run(*ON_SHARDS, "data.root=shards", HALT)
    halted("step 5 crash", *ON_SHARDS, "data.root=shards")
    own = [
        f"training.platform_settings.{name}.data_root={packed[0]}" for name in ("linux", "windows", "macos")
    ]
    shutil.rmtree("shards")
    assert_same_run(local, run(*ON_SHARDS, *own, HALT, "run.dir=out", resume=True))


@pytest.mark.full
@pytest.mark.parametrize("decode", [(), ("data.decode=decoder.py:decode",)])
def test_an_outage_at_any_moment_skips_no_sample(packed, proxy, monkeypatch, decode):
    write("decoder.py", "import torch\ndecode = lambda one: (torch.rand(3), int(one['cls']))")
    settings = ON_SHARDS[0], *ON_SHARDS[2:], *(decode or ON_SHARDS[1:2]), f"data.root={packed[0]}"
    settings += "data.on_error=skip", "data.cache_limit=0B", "training.max_steps=2", "data.limit=16"
    monkeypatch.setattr(remote, "PATIENCE", 0)
    counter = itertools.count()
    proxy.faults = (None for _ in counter)
    run(*settings)
    for good in [*range(2, 12), *range(12, next(counter) - 8, 16)]:
        proxy.faults = iter([None] * good + [503])
        # A read that is only a probe may fail and be forgotten.
        with suppress(StorageError):
            assert run(*settings)["skipped_samples"]["count"] == 0, good
    proxy.faults = itertools.chain([None] * 20, itertools.repeat(503))
    with pytest.raises(StorageError, match="the server fails"):
        run(*settings)


@pytest.mark.full
def test_the_checks_take_an_address(packed):
    root, on_s3 = packed
    for options in [], ["--data"], ["--as", "windows"]:
        done = command("check", quick_config(), *on_s3, *options)
        assert done.status == 0, done
    assert "must be a folder of this machine" in refusal("check", quick_config(), f"data.cache_dir={root}")
    assert "a size such as 50GB" in refusal("check", quick_config(), *on_s3, "data.cache_limit=50")
    assert "only shards" in refusal("train", quick_config(), "data.source=folder", f"data.root={root}")


@pytest.mark.full
@pytest.mark.parametrize(("secret", "status"), [(SECRET, "ok"), ("wrong", "problem")])
def test_doctor_lists_the_address(packed, monkeypatch, secret, status):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secret)
    checks = json.loads(command("doctor", quick_config(), *packed[1], "--json").out)["checks"]
    (found,) = (check for check in checks if check["name"] == "data_folder")
    assert found["status"] == status
    assert packed[0] in found["finding"]


@pytest.mark.full
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_job_and_the_server_are_each_killed_on_the_way(packed, server, ranks):
    same = f"run.processes={ranks}", *workers(1), mishaps([5, 0, "pause"], [15, 0, "pause"])
    on_s3 = *packed[1], *same, "run.dir=out"
    jobs = [start(*on_s3)]
    try:
        wait_for(lambda: Path("mishap-5").exists() or jobs[0].poll() is not None)
        kill_with_children(jobs[0])
        jobs[0].communicate()
        jobs.append(start(*on_s3, "--resume"))
        wait_for(lambda: Path("mishap-15").exists() or jobs[1].poll() is not None)
        server.kill()
        Path("go-15").touch()
        try:
            assert any("Trying again" in line for line in jobs[1].stdout)
        finally:
            server.start()
            server.wait()
        output = jobs[1].communicate()[0]
        assert jobs[1].returncode == 0, output
        jobs.append(start(*ON_SHARDS, "data.root=shards", *same, "run.dir=local"))
        jobs[2].communicate()
    finally:
        for job in jobs:
            if job.poll() is None:
                kill_with_children(job)
    assert [one["step"] for one in read_json("out/run.json")["starts"]] == [0, 4]
    assert_same_run(read_json("local/summary.json"), read_json("out/summary.json"))


@pytest.mark.full
@pytest.mark.parametrize("count", [0, 1])
def test_ctrl_c_stops_a_run_that_waits_for_the_server(packed, proxy, count):
    with start(*packed[1], *workers(count), mishaps([3, 0, "pause"]), "run.dir=out") as job:
        try:
            wait_for(Path("mishap-3").exists)
            proxy.faults = itertools.repeat("drop")
            Path("go-3").touch()
            assert any("Trying again" in line for line in job.stdout)
            signal_group(job, signal.SIGINT)
            job.communicate(timeout=120)
        finally:
            job.kill()
    assert read_json("out/summary.json")["status"] == "interrupted"
