"""`crosstrain update`, from a copy of this checkout that each test changes as a later version would."""

import io
import os
import shutil
import zipfile
from dataclasses import replace
from itertools import count
from pathlib import Path

import pytest

from framework.host.files import try_lock
from framework.scaffold import create, update
from framework.scaffold.update import change_for
from scaffolding import command, edit, new, tree, with_path
from support import ON_WINDOWS, ROOT, copy_checkout, crosstrain, read_json, write

needs_git = pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
NOTE, PRISTINE = "framework/note.py", ".crosstrain/pristine.zip"
TEXT = "a = 1\nb = 2\nc = 3\nd = 4\ne = 5\n"


@pytest.fixture
def ours(monkeypatch):
    checkout = copy_checkout(Path("checkout").absolute())
    for name in NOTE, "framework/other.py", "framework/old/part.py":
        write(checkout / name, TEXT)
    (checkout / "framework/blob.bin").write_bytes(b"\0one\r\n")
    monkeypatch.setattr(create, "PACKAGE", checkout / "framework")
    return checkout


@pytest.fixture
def project(ours):
    return new("birds", "--name", "鸟: birds", "--data", "table", "--license", "MIT")


def fresh():
    return tree(new("fresh", "--name", "鸟: birds", "--data", "table", "--license", "MIT"))


@needs_git
def test_a_newer_version_arrives_and_the_users_edits_stay(ours, project):
    edit(ours / "framework/__init__.py", '__version__ = "', '__version__ = "9')
    edit(ours / "framework/cli/common.py", "is not an option.", "is no option in this version.")
    edit(ours / "pyproject.toml", '"xxhash', '"trustme>=1",\n    "xxhash')
    edit(
        project / "framework/cli/common.py",
        "else describe_error(error),",
        'else "Mine: " + describe_error(error),',
    )
    edit(project / "pyproject.toml", "go here.\n", 'go here.\n    "pandas",\n')
    done = crosstrain("update", project, env=with_path(ours))
    assert done.returncode == 0, done.stderr
    assert "merged   framework/cli/common.py" in done.stdout, done.stderr
    assert "pip install ." in done.stdout
    refusal = crosstrain("check", "-x", cwd=project, env=with_path()).stderr
    assert refusal.startswith("Mine: argument -x: is no option in this version.")
    assert all(name in (project / "pyproject.toml").read_text("utf-8") for name in ("pandas", "trustme"))

    before = tree(project)
    assert "is older. Nothing was changed" in command("update", project, status=2)
    assert tree(project) == before


@needs_git
def test_changes_to_an_example_reach_its_project(ours):
    write(ours / "examples/lora/runs/first/left.py")
    project = new("birds", "--example", "lora")
    assert "is up to date with" in command("update", project)
    edit(ours / "examples/lora/tickets.py", "rank=16", "rank=8")
    edit(ours / "examples/lora/config.yaml", "epochs: 1", "epochs: 2")
    edit(ours / "pyproject.toml", 'example-lora = ["', 'example-lora = ["trustme>=1", "')
    edit(project / "birds_project/tickets.py", '"Ann"', '"Zoe"')
    command("update", project)
    expected = tree(new("fresh/birds", "--example", "lora"))
    expected["birds_project/tickets.py"] = expected["birds_project/tickets.py"].replace(b'"Ann"', b'"Zoe"')
    assert tree(project) == expected
    assert b"trustme" in expected["pyproject.toml"]
    assert [name for name in expected if "left.py" in name] == []


def test_a_project_whose_record_names_no_example_is_updated(project):
    pristine = create.read_pristine(project / PRISTINE)
    del pristine.answers["example"]
    (project / PRISTINE).write_bytes(pristine.packed())
    command("update", project)
    assert tree(project) == fresh()


def test_an_unedited_project_becomes_a_new_one_and_a_dry_run_says_the_same(ours, project):
    before = tree(project)
    assert "is up to date with" in command("update", project)
    edit(ours / NOTE, "a = 1", "a = 10")
    write(ours / "framework/added/__init__.py")
    (ours / "framework/blob.bin").write_bytes(b"\0two\r\n")
    shutil.rmtree(ours / "framework/old")
    planned = command("update", project / "configs", "--dry-run").splitlines()
    assert tree(project) == before
    assert [line.split() for line in planned[1:-1]] == [
        ["added", "framework/added/__init__.py"],
        ["updated", "framework/blob.bin"],
        ["updated", NOTE],
        ["removed", "framework/old/part.py"],
    ]
    write(project / "framework/old/__pycache__/part.pyc")
    assert command("update", project).splitlines()[:-1] == planned[:-1]
    assert tree(project) == fresh()
    assert not (project / "framework/old").exists()


@needs_git
def test_a_conflict_is_shown_until_it_is_resolved_and_is_never_merged_into(ours, project):
    edit(ours / NOTE, "b = 2", "b = 'ours'")
    edit(ours / NOTE, "e = 5", "e = 50")
    edit(project / NOTE, "b = 2", "b = 'mine'")
    conflict = "<<<<<<< yours\nb = 'mine'\n=======\nb = 'ours'\n>>>>>>> crosstrain\n"
    assert "b = 'ours'" in command("update", project, "--dry-run")
    assert f"conflict {NOTE}: both changed it at line 2." in command("update", project, status=1)
    assert (project / NOTE).read_text() == f"a = 1\n{conflict}c = 3\nd = 4\ne = 50\n"
    assert "markers are still at line 2" in command("update", project, status=1)

    edit(ours / NOTE, "e = 50", "e = 500")
    before = tree(project)
    assert "Resolve that first" in command("update", project, status=2)
    assert tree(project) == before
    edit(project / NOTE, conflict, "b = 'both'\n")
    command("update", project)
    assert (project / NOTE).read_text() == "a = 1\nb = 'both'\nc = 3\nd = 4\ne = 500\n"


@needs_git
def test_a_project_of_the_old_layout_learns_where_its_edited_code_went(ours):
    # The last is a name that other code has taken since.
    old_files = "framework/workflows/train.py", "framework/engine/loop.py", "framework/data/cache.py"
    for name in old_files:
        write(ours / name, TEXT)
    project = new("birds")
    for name in old_files:
        (ours / name).unlink()
    shutil.copy(ROOT / "framework/data/cache.py", ours / "framework/data")
    for name in old_files[1:]:
        edit(project / name, "b = 2", "b = 'mine'")

    output = command("update", project, status=1)
    assert "removed  framework/workflows/train.py" in output
    assert "engine/loop.py: you edited it, and its code has moved to framework/engine/trainer.py" in output
    assert "the old has moved to framework/data/sources/cifar.py" in output
    assert not (project / "framework/workflows").exists()
    assert (project / "framework/engine/loop.py").read_text() == TEXT.replace("b = 2", "b = 'mine'")
    assert b"b = 'mine'" in (project / "framework/data/cache.py").read_bytes()


@needs_git
def test_a_project_of_the_new_layout_is_told_of_no_moves(ours, project):
    for side, text in (ours, "ours"), (project, "mine"):
        edit(side / "framework/data/cache.py", '"""', f'"""{text}')
    assert "data/cache.py: both changed it at line 1.\n" in command("update", project, status=1)


def test_all_code_has_moved_to_files_that_exist():
    targets = read_json(ROOT / "template/moved.json")
    assert [name for name in targets if not (ROOT / "framework" / name).is_file()] == []


def test_only_a_merge_needs_git(ours, project, monkeypatch):
    monkeypatch.setenv("PATH", str(Path("nothing").absolute()))
    edit(ours / NOTE, "a = 1", "a = 10")
    command("update", project)
    edit(ours / NOTE, "a = 10", "a = 100")
    edit(project / NOTE, "e = 5", "e = 50")
    before = tree(project)
    assert "Nothing was changed. Install git" in command("update", project, status=2)
    assert tree(project) == before


@pytest.mark.skipif(ON_WINDOWS, reason="the stand-in for git is a shell script")
def test_a_git_that_only_fails_empties_no_file(ours, project, monkeypatch):
    write("bin/git", "#!/bin/sh\necho no developer tools >&2\nexit 1\n").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path("bin").absolute()))
    edit(ours / NOTE, "a = 1", "a = 10")
    edit(project / NOTE, "e = 5", "e = 50")
    before = tree(project)
    assert "(no developer tools)" in command("update", project, status=2)
    assert tree(project) == before


@needs_git
def test_the_users_git_config_does_not_change_the_markers(monkeypatch):
    config = write("gitconfig", "[merge]\nconflictStyle = diff3\n[core]\nautocrlf = true\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(config.absolute()))
    merged = change_for("file", b"a\n", b"b\n", b"c\n").content
    assert merged == b"<<<<<<< yours\nb\n=======\nc\n>>>>>>> crosstrain\n"


def test_what_cannot_be_merged_stays_as_the_user_has_it(ours, project):
    for side, text in (ours, b"ours"), (project, b"mine"):
        (side / "framework/blob.bin").write_bytes(b"\0" + text)
        (side / "framework/twin.py").write_bytes(text)
    edit(project / "framework/old/part.py", "a = 1", "a = 0")
    (ours / "framework/old/part.py").unlink()
    edit(ours / NOTE, "a = 1", "a = 0")
    (project / NOTE).unlink()
    write(project / "framework/mine.py", TEXT)
    before, output = tree(project), command("update", project, status=1)
    assert f"skipped  {NOTE}" in output
    assert "3 files have conflicts" in output
    beside = {"framework/blob.bin.crosstrain-new": b"\0ours", "framework/twin.py.crosstrain-new": b"ours"}
    assert tree(project) == before | beside | {PRISTINE: fresh()[PRISTINE]}
    assert "2 files have conflicts" in command("update", project, status=1)


@pytest.mark.windows
@needs_git
def test_crlf_and_a_byte_order_mark_are_no_edits_and_are_kept(ours, project):
    edit(project / NOTE, "a = 1", "a = 0")
    for name, data in tree(project).items():
        if b"\0" not in data:
            (project / name).write_bytes(b"\xef\xbb\xbf" * (name == NOTE) + data.replace(b"\n", b"\r\n"))
    for name in NOTE, "framework/other.py":
        edit(ours / name, "e = 5", "e = 6")
    (ours / "framework/old/part.py").unlink()
    verbs = [line.split()[0] for line in command("update", project).splitlines()[1:-1]]
    assert verbs == ["merged", "removed", "updated"]
    assert (project / NOTE).read_bytes() == b"\xef\xbb\xbfa = 0\r\nb = 2\r\nc = 3\r\nd = 4\r\ne = 6\r\n"
    assert (project / "framework/other.py").read_bytes().count(b"\r\n") == 5


@pytest.mark.parametrize(
    ("base", "yours", "new", "merged"),
    [
        (b"a\n", b"mine", b"ours", b"<<<<<<< yours\nmine\n=======\nours\n>>>>>>> crosstrain\n"),
        (b"a\n", b"", b"b\n", b"<<<<<<< yours\n=======\nb\n>>>>>>> crosstrain\n"),
        (b"a\nb\nc\n", "# 鸟\nb\nc".encode("gbk"), b"a\nb\nd\n", "# 鸟\nb\nd\n".encode("gbk")),
        (b"", b"", b"a\n", b"a\n"),
    ],
    ids=["no last line end", "emptied", "not UTF-8", "was empty"],
)
@needs_git
def test_odd_texts_merge(base, yours, new, merged):
    assert change_for("file", base, yours, new).content == merged


@pytest.mark.skipif(ON_WINDOWS, reason="links need a privilege there, and files have no mode")
def test_nothing_is_written_through_a_link_and_a_mode_is_kept(ours, project):
    (project / "framework/old").rename("elsewhere")
    (project / "framework/old").symlink_to(Path("elsewhere").absolute())
    (project / NOTE).chmod(0o750)
    for name in NOTE, "framework/old/part.py":
        edit(ours / name, "a = 1", "a = 0")
    assert "framework/old is a link" in command("update", project, status=1)
    assert Path("elsewhere/part.py").read_text() == TEXT
    assert (project / NOTE).stat().st_mode & 0o777 == 0o750
    (project / "framework/old").unlink()
    Path("elsewhere").rename(project / "framework/old")
    command("update", project)
    assert tree(project) == fresh()


@needs_git
def test_an_update_cut_at_any_step_goes_on_to_the_same_end(ours, project, monkeypatch):
    for name in NOTE, "framework/other.py":
        edit(ours / name, "c = 3", "c = 'ours'")
    edit(project / NOTE, "c = 3", "c = 'mine'")
    write(ours / "framework/added.py", TEXT)
    (ours / "framework/old/part.py").unlink()
    unbroken = shutil.copytree(project, Path("unbroken"))
    command("update", unbroken, status=1)
    edit(unbroken / "framework/other.py", "a = 1", "a = 'meanwhile'")
    expected, real = tree(unbroken), os.replace

    for last in count():
        steps = count()

        def replace_or_stop(*arguments, last=last, steps=steps):
            if next(steps) == last:
                raise KeyboardInterrupt
            real(*arguments)

        cut = shutil.copytree(project, Path(f"cut-{last}"))
        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", replace_or_stop)
            try:
                update.update_project(cut)
                break
            except KeyboardInterrupt:
                pass
        edit(cut / "framework/other.py", "a = 1", "a = 'meanwhile'")
        command("update", cut, status=1)
        assert tree(cut) == expected
    assert last == 5


def test_a_wrong_archive_is_refused(project, monkeypatch):
    good, packed = create.read_pristine(project / PRISTINE), (project / PRISTINE).read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(create, "FORMAT", 2)
        newer = good.packed()
    with zipfile.ZipFile(foreign := io.BytesIO(), "w") as archive:
        archive.writestr("record.json", "[]")
    outside = write("outside", "mine")
    faults = {
        packed[:5000]: "Restore it",
        packed.replace(b"\n", b"\r\n"): "Restore it",
        foreign.getvalue(): "Restore it",
        replace(good, files={"../outside": b"mine"}).packed(): "is no file of a project",
        newer: "has format 2",
    }
    for content, hint in faults.items():
        (project / PRISTINE).write_bytes(content)
        assert hint in command("update", project, status=2)
    assert outside.exists()
    assert "is in no project" in command("update", status=2)


def test_one_update_at_a_time(project, monkeypatch):
    locks = []
    monkeypatch.setattr(
        update, "try_lock", lambda path, seconds: locks.append(path) or try_lock(path, seconds)
    )
    command("update", project)
    with try_lock(locks[0], 0):
        assert "another update is running" in command("update", project, status=1)
