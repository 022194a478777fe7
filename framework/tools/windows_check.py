"""`check --as windows`: finds the settings, file names and code that would fail on Windows."""

import ast
import os
import re
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from framework.config.fields import KeyPath, dotted, lookup
from framework.config.load import callables_in
from framework.config.schema import Config
from framework.config.yaml_io import ConfigProblem
from framework.host.files import (
    MAX_PATH,
    is_address,
    is_foreign,
    local_path,
    utf16_length,
    why_name_refused,
    why_windows_refuses,
)

# Limits on the walk through file names.
MAX_NAMES = 200_000
# So that one huge class folder does not use up the whole allowance.
MAX_NAMES_PER_FOLDER = 50_000
# For a network drive.
MAX_SECONDS = 5.0
MAX_SHOWN = 5
_TOOL_FOLDERS = frozenset(
    {".git", ".hg", ".svn", ".tox", ".nox", ".venv", ".cache", ".ipynb_checkpoints", "__pycache__"}
    | {".mypy_cache", ".pytest_cache", ".ruff_cache", "node_modules", "site-packages"}
)
# These mark a virtual environment, a conda environment or a cache, under any name.
_TOOL_MARKERS = frozenset({"pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"})
# Each problem with a name, and its hint.
_REFUSED = "names that Windows refuses", "Rename them"
_SAME_BUT_CASE = "names that differ only by case, which Windows takes for one", "Rename or merge them"
_TOO_LONG = (
    f"paths over the {MAX_PATH - 1} characters that Windows allows by default",
    "Shorten them, or turn on LongPathsEnabled there",
)

_ROOT = ("data", "root")
_WINDOWS_ROOT = ("training", "platform_settings", "windows", "data_root")
_DEFAULT_PATH_HINT = "Give a path relative to the project."
_PATH_HINTS: dict[KeyPath, str] = {
    _ROOT: f"Set {dotted(_WINDOWS_ROOT)}, or give a relative path.",
    _WINDOWS_ROOT: "Give one with a drive, such as 'D:\\data', or a relative one.",
    ("data", "cache_dir"): "Give a relative path, or remove it to use each system's own cache.",
}
_WINDOWS_FOLDER = re.compile(r"[A-Za-z]:[\\/]|\\\\[\w.-]+\\")

_GUARD = 'put it under `if sys.platform != "win32":`'
_SPAWN = 'the "spawn" start method'
# What Windows lacks, with what works on every system.
_UNIX_ONLY: dict[str, str] = {
    name: instead
    for instead, names in {
        "filelock": "fcntl",
        "psutil": "resource os.getloadavg os.sched_getaffinity os.sched_setaffinity os.nice os.killpg",
        "getpass.getuser()": "pwd",
        "platform.uname()": "os.uname",
        "shutil.disk_usage()": "os.statvfs",
        _SPAWN: "os.fork os.forkpty os.register_at_fork",
        "threading.Timer": "signal.alarm signal.setitimer signal.SIGALRM",
        "": """grp posix pty syslog termios tty os.chown os.getuid os.geteuid os.getgid os.mkfifo os.setsid
            os.sysconf os.pread os.pwrite os.posix_fadvise mmap.PROT_READ mmap.MAP_SHARED mmap.MAP_PRIVATE
            signal.SIGCHLD signal.SIGHUP signal.SIGKILL signal.SIGPIPE signal.SIGUSR1 signal.SIGUSR2""",
    }.items()
    for name in names.split()
}
_BRANCHES = (ast.If, ast.IfExp, ast.BoolOp, ast.Match)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_TESTS_PLATFORM = re.compile(r"(?i)platform|os\.name|hasattr|win(dows|32)|\bis_?win|linux|posix|unix")

# Text such as /images/train may be a key in a file, so only the usual top folders count.
_UNIX_FOLDER = re.compile(
    r"/(data|datasets|dev|home|media|mnt|opt|root|scratch|srv|tmp|usr|var|workspace|Users|Volumes)/"
)


@dataclass
class Findings:
    """What `check --as windows` or `check --data` has found, as text to print."""

    lines: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    # These don't change the exit status.
    notes: list[str] = field(default_factory=list)

    def verdict(self) -> str:
        return counted(len(self.errors), "fault") if self.errors else "no faults"


@dataclass
class WindowsFindings(Findings):
    tried: list[str] = field(default_factory=list)
    # The settings that name something which this machine lacks.
    absent: list[KeyPath] = field(default_factory=list)

    def verdict(self) -> str:
        return f"{super().verdict()} as Windows. Tried {join_words(self.tried)}."


def counted(count: int, noun: str) -> str:
    """Such as "1 file" or "2,000 files"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def join_words(words: Sequence[str], limit: int | None = None) -> str:
    """Such as "a, b and c", or beyond the limit "a, b and 7 more"."""
    if limit and len(words) > limit:
        words = [*words[:limit], f"{len(words) - limit:,} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def with_examples(heading: str, examples: Sequence[str], total: int) -> str:
    """A heading, with some of `total` examples indented below it."""
    more = [f"and {total - len(examples):,} more"] if total > len(examples) else []
    return "\n  ".join([heading, *examples, *more])


class Root(NamedTuple):
    """The data folder that Windows would use, and the one that stands in for it on this machine."""

    on_windows: str
    here: str
    exists: bool

    @property
    def folder(self) -> Path | None:
        return local_path(self.here) if self.exists and local_path(self.here).is_dir() else None

    @property
    def is_elsewhere(self) -> bool:
        """Whether Windows may well have data that this machine lacks."""
        return not self.exists and (self.here != self.on_windows or bool(PureWindowsPath(self.here).drive))


def choose_root(config: Config) -> Root:
    settings = config.training.platform_settings
    on_windows = settings.windows.data_root or config.data.root
    usual = settings.here.data_root or config.data.root
    found = next(filter(_exists_here, [on_windows, usual, config.data.root]), None)
    return Root(on_windows, found or usual, found is not None)


def check_settings_and_files(config: Config, missing: Mapping[KeyPath, ConfigProblem]) -> WindowsFindings:
    """Make the checks that run none of the user's code. `missing` are the callables that were not found."""
    root, workers = choose_root(config), config.training.platform_settings.windows.num_workers
    settings = f"Windows would use num_workers: {workers}, start_method: spawn, data_root: {root.on_windows}"
    findings = WindowsFindings([settings], tried=["the settings"], absent=list(missing))
    _check_paths(config, missing, findings)
    if config.run.compile:
        findings.notes.append("run.compile needs Visual Studio's compiler, cl, on Windows.")

    # The project's place on Windows is unknown, so count path lengths from the shortest possible one.
    project = PureWindowsPath("C:/", Path.cwd().name)
    names = _check_names(Path(), str(project), findings, but_not=root.folder)
    if root.folder:
        names += _check_names(root.folder, str(project / root.on_windows), findings)
    if names:
        findings.tried.append(counted(names, "file name"))

    references = [one for key, one in callables_in(config.model_dump()).items() if key not in missing]
    if files := _check_code(references, findings):
        findings.tried.append(counted(files, "Python file"))
    return findings


# Paths in the config


def _check_paths(config: Config, missing: Mapping[KeyPath, ConfigProblem], findings: WindowsFindings) -> None:
    unexplained = dict(missing)
    for key, path in _paths(config):
        origin = config._origins.of(key)
        beside = (origin.file or config._origins.of(()).file or Path()).parent
        problem = _why_unusable(key, path) or _why_wrong_case(key, path, beside)
        elsewhere = bool(PureWindowsPath(path).drive) and not _exists_here(path)
        if problem:
            findings.errors.append(str(ConfigProblem(origin, f"{dotted(key)} {problem}")))
        elif elsewhere and key not in (_ROOT, _WINDOWS_ROOT):
            note = f"{dotted(key)} is {path}, which this machine lacks, so it was not tried."
            findings.notes.append(str(ConfigProblem(origin, note)))
        if problem or elsewhere:
            unexplained.pop(key, None)
        if elsewhere and "args" in key:
            findings.absent.append(key)
    findings.errors += map(str, unexplained.values())


def _exists_here(path: str) -> bool:
    is_on_disk = not is_foreign(path) and os.path.exists(local_path(path))  # noqa: PTH110 - never raises
    return is_on_disk or is_address(path)


def _paths(config: Config) -> Iterator[tuple[KeyPath, str]]:
    """Each setting that holds a path, with that path."""
    data = config.model_dump()
    root = _WINDOWS_ROOT if lookup(data, _WINDOWS_ROOT) else _ROOT
    for key in root, ("data", "cache_dir"), ("model", "weights"), ("run", "dir"):
        if (path := lookup(data, key)) and not (key == root and is_address(path)):
            yield key, path
    for name, reference in callables_in(data).items():
        # As typed: finding the file may have made its path relative, or absolute.
        place = (config._origins.of(name).text or reference).rpartition(":")[0]
        if place.lower().endswith(".py"):
            yield name, place
    yield from _paths_in_args(data, ())


def _paths_in_args(value: Any, key: KeyPath) -> Iterator[tuple[KeyPath, str]]:
    if isinstance(value, dict | list):
        for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _paths_in_args(inner, (*key, name))
    elif isinstance(value, str) and "args" in key:
        is_on_disk = "/" in value.strip("/") and not is_address(value) and _exists_here(value)
        if is_on_disk or _UNIX_FOLDER.match(value) or _WINDOWS_FOLDER.match(value):
            yield key, value


def _why_unusable(key: KeyPath, path: str) -> str | None:
    if re.match("/(?!/)", path):
        return f"is {path}, a path that Windows does not have. {_PATH_HINTS.get(key, _DEFAULT_PATH_HINT)}"
    # In `args` it may be a pattern, with * or ? in it.
    if (reason := why_windows_refuses(path)) and "args" not in key:
        return f"is a path that Windows refuses: {reason}. Choose another name."
    if (length := utf16_length(path)) >= MAX_PATH:
        return f"has {length} characters, and Windows allows {MAX_PATH - 1} by default. Shorten it."
    return None


def _why_wrong_case(key: KeyPath, path: str, beside: Path) -> str | None:
    """For a path that Windows would find and Linux would not. Windows' own data root may be in any case."""
    if key == _WINDOWS_ROOT or PureWindowsPath(path).anchor or path.startswith("~"):
        return None
    typed = PureWindowsPath(path)
    folders = [Path(), beside] if typed.suffix.lower() == ".py" else [Path()]
    spellings = [found for folder in folders if (found := _spelling_on_disk(folder, typed.parts))]
    if not spellings or typed.parts in spellings:
        return None
    on_disk = "/".join(spellings[0])
    return f"is {path}, but the letter case on disk differs, which Linux minds. Write {on_disk}."


def _spelling_on_disk(folder: Path, names: tuple[str, ...]) -> tuple[str, ...] | None:
    """The parts of a path under `folder`, in the letter case that they have on disk."""
    found: list[str] = []
    for name in names:
        try:
            entries = [*os.listdir(folder.joinpath(*found)), ".."]  # noqa: PTH208 - only names are needed
        except OSError:
            return None
        alike = [entry for entry in entries if entry.lower() == name.lower()]
        if not alike:
            return None
        found.append(name if name in alike else alike[0])
    return tuple(found)


# Names on disk


def _check_names(top: Path, on_windows: str, findings: Findings, but_not: Path | None = None) -> int:
    """Report the names under `top` that Windows can't have. Returns the number of names read.

    `on_windows` is the shortest path that `top` could have there.
    """
    folders, count, is_cut_short = _read_names(top, but_not)
    found = defaultdict[tuple[str, str], list[str]](list)
    start = len(top.as_posix()) + 1 if top.parts else 0
    for folder, names in folders.items():
        prefix = f"{folder.as_posix()}/" if folder.parts else ""
        room = MAX_PATH - utf16_length(on_windows.rstrip("\\/")) - 1 - utf16_length(prefix[start:])
        by_case = defaultdict[str, list[str]](list)
        for name in names:
            by_case[name.lower()].append(name)
            if reason := why_name_refused(name):
                found[_REFUSED].append(f"{prefix or './'}: {reason}")
            # Entries of a folder that is itself too long are not listed: the same fix covers them.
            elif 0 <= room <= utf16_length(name):
                path = prefix + name
                found[_TOO_LONG].append(f"{path[:50]}...{path[-40:]}" if len(path) > 100 else path)
        for alike in by_case.values():
            if len(alike) > 1:
                found[_SAME_BUT_CASE].append(f"{prefix or './'}: {join_words(list(map(repr, alike)))}")
    place = top.as_posix() if top.parts else "The project's folder"
    for (problem, hint), lines in found.items():
        heading = f"{place} holds {problem}. {hint}:"
        findings.errors.append(with_examples(heading, lines[:MAX_SHOWN], len(lines)))
    if is_cut_short:
        findings.notes.append(f"{place} is large: only {count:,} names were read, from the top down.")
    return count


def _read_names(top: Path, but_not: Path | None) -> tuple[dict[Path, list[str]], int, bool]:
    """Return the names in each folder under `top`, how many were read, and whether a limit left some out."""
    names, count, is_cut_short = dict[Path, list[str]](), 0, False
    # Links are followed, as data is often put together from them, but each folder is read once.
    seen = {os.path.realpath(but_not)} if but_not else set()
    # Breadth first, so that all class folders come before any limit.
    queue, deadline = deque([top]), time.monotonic() + MAX_SECONDS
    while queue and count < MAX_NAMES and time.monotonic() < deadline:
        folder = queue.popleft()
        if (real := os.path.realpath(folder)) in seen:
            continue
        seen.add(real)
        with suppress(OSError), os.scandir(folder) as scan:
            is_folder = {entry.name: _is_folder(entry) for entry in islice(scan, MAX_NAMES_PER_FOLDER)}
            is_cut_short |= next(scan, None) is not None
            if folder == top or _TOOL_MARKERS.isdisjoint(is_folder):
                count += len(is_folder)
                names[folder] = sorted(is_folder.keys() - _TOOL_FOLDERS)
                queue.extend(folder / name for name in names[folder] if is_folder[name])
    return names, count, is_cut_short or bool(queue)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link that leads to itself
        return False


# Code


def _check_code(references: Iterable[str], findings: Findings) -> int:
    """Report Unix-only code in the user's files and those that they import. Returns the number of files read.

    Code in a function or a branch may never run, so it gets only a note.
    """
    queue = deque((file, True) for reference in references for file in _files_named(reference))
    seen = set()
    while queue:
        file, is_imported = queue.popleft()
        if file.resolve() in seen:
            continue
        seen.add(file.resolve())
        reported: set[object] = set()
        for node, on_import in _unguarded(_parsed(file), is_imported):
            line = f"{file.as_posix()}:{getattr(node, 'lineno', 1)}"
            if (note := _portability_note(node)) and note not in reported:
                reported.add(note)
                findings.notes.append(f"{line}: {note}")
            users_files = list(_files_imported(node, file))
            # Those that are sure to be imported come first, as each file is read once.
            (queue.extendleft if on_import else queue.extend)((one, on_import) for one in users_files)
            for name, instead in () if users_files else _unix_names(node):
                if (name, on_import) not in reported:
                    reported.add((name, on_import))
                    hint = f"Use {instead}, or {_GUARD}." if instead else f"Do without, or {_GUARD}."
                    fails = "importing this file" if on_import else "this line, if it is reached,"
                    message = f"{line}: Windows has no {name}, so {fails} fails there. {hint}"
                    (findings.errors if on_import else findings.notes).append(message)
    return len(seen)


def _parsed(file: Path) -> ast.AST:
    try:
        return ast.parse(file.read_bytes())
    except (SyntaxError, ValueError, OSError):  # the import itself reports it
        return ast.Module([], [])


def _unguarded(parent: ast.AST, on_import: bool) -> Iterator[tuple[ast.AST, bool]]:
    """The nodes outside any platform test or error handler, and whether each is sure to run on import."""
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.If) and _TESTS_PLATFORM.search(ast.unparse(node.test)):
            # A platform test that returns or raises guards all that follows.
            if _may_leave(node):
                return
        elif not _is_guard(node):
            yield node, on_import
            yield from _unguarded(node, on_import and not isinstance(node, _FUNCTIONS + _BRANCHES))


def _may_leave(node: ast.AST) -> bool:
    inner = (child for child in ast.iter_child_nodes(node) if not isinstance(child, _FUNCTIONS))
    return isinstance(node, ast.Return | ast.Raise) or any(map(_may_leave, inner))


def _is_guard(node: ast.AST) -> bool:
    if isinstance(node, ast.With):
        return any("suppress" in ast.unparse(item) for item in node.items)
    if isinstance(node, ast.IfExp | ast.BoolOp | ast.Match):
        return bool(_TESTS_PLATFORM.search(ast.unparse(getattr(node, "subject", node))))
    return isinstance(node, ast.Try) and bool(node.handlers)


def _unix_names(node: ast.AST) -> list[tuple[str, str]]:
    """The names in `node` that Windows lacks, each with its portable replacement."""
    if isinstance(node, ast.Call):
        called = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
        method = getattr(node.args[0], "value", None) if node.args else None
        forks = called in ("get_context", "set_start_method") and method in ("fork", "forkserver")
        return [(f'"{method}" start method', _SPAWN)] * forks
    names = _modules_imported(node) if not getattr(node, "level", 0) else []
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
        names = [f"{node.value.id}.{node.attr}"]
    return [(name, _UNIX_ONLY[name]) for name in names if name in _UNIX_ONLY]


def _portability_note(node: ast.AST) -> str | None:
    """A note for code that runs on Windows but behaves differently there."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str) and _UNIX_FOLDER.match(node.value):
        return f"Windows has no folder {node.value[:60]}. If this is a path, take it from the config."
    if not isinstance(node, ast.Call):
        return None
    method = node.func.attr if isinstance(node.func, ast.Attribute) else None
    constants = [getattr(argument, "value", None) for argument in node.args]
    if method in ("split", "rsplit", "rpartition") and constants[:1] == ["/"]:
        return 'Windows parts its paths with \\, not "/". If this is a path, use Path(...).parts or .name.'
    if _lacks_encoding(node, method, constants):
        return 'Windows takes this text for its own code page, not UTF-8. Pass encoding="utf-8".'
    return None


def _lacks_encoding(call: ast.Call, method: str | None, constants: list[object]) -> bool:
    named = {keyword.arg: getattr(keyword.value, "value", None) for keyword in call.keywords}
    if "encoding" in named or None in named:
        return False
    if getattr(call.func, "id", None) == "open":
        mode = constants[1] if len(constants) > 1 else named.get("mode", "r")
        return isinstance(mode, str) and "b" not in mode and len(constants) < 4
    return (method, len(constants)) in (("read_text", 0), ("write_text", 1))


def _modules_imported(node: ast.AST) -> list[str]:
    """The modules that a statement may import. After `from`, each name may be a module too."""
    if isinstance(node, ast.ImportFrom):
        return [node.module or "", *(f"{node.module or ''}.{alias.name}" for alias in node.names)]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def _files_named(reference: str) -> list[Path]:
    place = reference.rpartition(":")[0]
    return [Path(place)] if place.endswith(".py") else list(_files_of(place, Path()))


def _files_imported(node: ast.AST, file: Path) -> Iterator[Path]:
    level = getattr(node, "level", 0)
    folders = list(file.parents[level - 1 : level]) if level else [file.parent, Path()]
    for name in _modules_imported(node):
        # A project holds its own copy of Crosstrain.
        if name.partition(".")[0] != "framework":
            yield from (found for folder in folders for found in _files_of(name, folder))


def _files_of(module: str, folder: Path) -> Iterator[Path]:
    """The files that importing `module` from `folder` would run."""
    for name in filter(None, module.split(".")):
        yield from filter(Path.is_file, [folder / name / "__init__.py", folder / f"{name}.py"])
        folder /= name
