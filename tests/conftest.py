import sys

import pytest

pytest.register_assert_rewrite("support")
from support import PROJECT, ROOT  # noqa: E402


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    """Each test works in an empty folder, with its own cache, and forgets the user code that it imported."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))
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
