import ctypes
import inspect
import multiprocessing
import os
import re
import signal
import sys

import pytest

# Tests run side by side, and OpenMP's idle threads would spin on the cores that the others need.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
pytest.register_assert_rewrite("support", "jobs_support")
from support import CHOSEN, ON_WINDOWS, PROJECT, ROOT  # noqa: E402


def pytest_addoption(parser):
    parser.addoption(
        "--start-methods",
        default=os.environ.get("TEST_START_METHODS", "fork") if sys.platform == "linux" else "spawn",
        help="repeat the loader's tests under each of these, such as fork,spawn,forkserver",
    )


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "windows: Windows puts this at risk, so .ci/run runs it under Wine too"
    )
    config.addinivalue_line("markers", "full: slow or exhaustive, so only `tox -m full` runs it")
    config.addinivalue_line("markers", "full_after_first: its first case is quick, and the others are `full`")
    config.addinivalue_line("markers", "start_methods: given to each test that --start-methods repeats")
    known = multiprocessing.get_all_start_methods()
    if not set(config.option.start_methods.split(",")) <= set(known):
        raise pytest.UsageError(f"--start-methods is {config.option.start_methods}. Choose from: {known}.")
    if ON_WINDOWS:
        # A CI service may have told its children to ignore Ctrl+C.
        ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)
    else:
        # So does a shell, for a job in the background.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        # Its workers then start as quickly as forked ones.
        multiprocessing.set_forkserver_preload(["torch"])


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = set()
    for item in items:
        if item.get_closest_marker("full_after_first"):
            if item.function in seen:
                item.add_marker("full")
            seen.add(item.function)


def pytest_generate_tests(metafunc):
    methods = metafunc.config.option.start_methods.split(",")
    makes_loaders = getattr(getattr(metafunc.module, "load", None), "__module__", "") == "loading"
    names_a_method = re.search(r'\bmethod\b|"fork"|"spawn"|\bpython\b', inspect.getsource(metafunc.function))
    if makes_loaders and len(methods) > 1 and not names_a_method:
        cases = [pytest.param(method, marks=pytest.mark.start_methods) for method in methods]
        metafunc.parametrize("_start_method", cases, indirect=True)


@pytest.fixture(scope="session")
def on_two(tmp_path_factory):
    """Like `support.run`, on two ranks that all tests share."""
    from jobs_support import rank_pair

    with rank_pair(tmp_path_factory.mktemp("ranks") / "log") as train:
        yield train


@pytest.fixture(autouse=True)
def _start_method(request):
    CHOSEN.method = getattr(request, "param", request.config.option.start_methods.split(",")[0])


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    """Each test works in an empty folder, with its own cache, and forgets the user code that it imported."""
    monkeypatch.chdir(tmp_path)
    for name in "XDG_CACHE_HOME", "WIN_PD_OVERRIDE_LOCAL_APPDATA":
        monkeypatch.setenv(name, str(tmp_path / "user-cache"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.delenv("CROSSTRAIN_CONFIG", raising=False)
    monkeypatch.delenv("CROSSTRAIN_CONTAINER", raising=False)
    monkeypatch.delenv("CROSSTRAIN_AUTO_RESUME", raising=False)
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = set(sys.modules)
    yield
    for name in set(sys.modules) - before:
        spec = getattr(sys.modules[name], "__dict__", {}).get("__spec__")
        if any(str(folder) in repr(spec).replace("\\\\", "\\") for folder in (tmp_path, PROJECT)):
            del sys.modules[name]
