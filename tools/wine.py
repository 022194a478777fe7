"""Runs Windows Python under Wine, with this project's dependencies and those of its tests.

    python tools/wine.py -m pytest -k resume
    python tools/wine.py train.py quickstart

WINE_PYTHON names the python.exe. docs/platforms.md shows how to get one, and has the other settings.
"""

import os
import shutil
import struct
import subprocess
import sys
import tomllib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

PYPROJECT = Path(__file__).resolve().parent.parent / "pyproject.toml"
# The first three would open dialogs. With mountmgr.sys, importing torch takes twice as long.
DISABLED = "mscoree", "mshtml", "winedbg.exe", "winemenubuilder.exe", "mountmgr.sys"
# numpy and torch crash on Wine's own C and C++ runtimes, so those beside python.exe come first.
NATIVE = (
    *("ucrtbase", "vcruntime140", "vcruntime140_1", "vcomp140", "concrt140"),
    *("msvcp140", "msvcp140_1", "msvcp140_2", "msvcp140_atomic_wait"),
)


def refuse(message: str) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(2)


def find_python() -> Path:
    named = os.environ.get("WINE_PYTHON")
    hint = "Set it to the python.exe of a Windows Python; docs/platforms.md shows how to get one."
    if not named:
        refuse(f"WINE_PYTHON is not set. {hint}")
    python = Path(named).expanduser().absolute()
    if python.suffix.lower() != ".exe" or not python.is_file():
        refuse(f"WINE_PYTHON is {named}, which is no .exe file. {hint}")
    if (python.parent / "lib").is_dir() and (python.parent / "Lib").is_dir():
        refuse(f"{python.parent / 'lib'} hides Lib beside it from Windows Python. Remove it.")
    if missing := [name for name in ("ucrtbase", "msvcp140") if not (python.parent / f"{name}.dll").exists()]:
        refuse(
            f"WINE_PYTHON is {named}, which has no {missing[0]}.dll beside it, and torch needs one. {hint}"
        )
    return python


class Wine:
    def __init__(self, home: Path) -> None:
        self.prefix, self.venv = home / "prefix", home / "venv"
        self.python = self.venv / "Scripts/python.exe"
        self.environment = {
            "WINEDEBUG": "-all",
            # Intel's OpenMP asks Wine for facts about the cores that it doesn't have.
            "KMP_AFFINITY": "disabled",
            **os.environ,
            "WINEPREFIX": str(self.prefix),
            "WINEDLLOVERRIDES": f"{','.join(DISABLED)}=;{','.join(NATIVE)}=n,b",
        }
        # Linux's folders; tox's UTF-8, which would hide what a code page does; and compiling at each start.
        for name in "PYTHONHOME", "VIRTUAL_ENV", "TMPDIR", "PYTHONIOENCODING", "PYTHONDONTWRITEBYTECODE":
            self.environment.pop(name, None)

    def start(self, *command: str | Path) -> "subprocess.Popen[bytes]":
        """On pipes: Windows Python does not start if its output is a Unix file."""
        return subprocess.Popen(
            ["wine", *command],
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def ask(self, *command: str | Path) -> str:
        process = self.start(*command)
        output = process.communicate()[0].decode(errors="replace").strip()
        if process.returncode:
            refuse(f"wine {' '.join(map(str, command))} failed with status {process.returncode}:\n{output}")
        return output

    def stop(self) -> None:
        """Ends every program in this prefix."""
        subprocess.run(["wineserver", "-k"], env=self.environment, check=False)

    def prepare(self, python: Path) -> None:
        done = self.venv / "installed"
        project = tomllib.loads(PYPROJECT.read_text("utf-8"))["project"]
        # The tests install the project, with pip.
        packages = [*project["dependencies"], *project["optional-dependencies"]["test"], "pip"]
        packages += os.environ.get("WINE_PACKAGES", "").split()
        wanted = "\n".join([str(python), str(python.stat().st_mtime_ns), *packages]).encode()
        if done.exists() and done.read_bytes() == wanted:
            return
        if not shutil.which("uv"):
            refuse("uv is needed to install the Windows packages. Run: pip install uv")
        print(f"Installing the Windows packages in {self.venv}", file=sys.stderr)
        self.prefix.mkdir(parents=True, exist_ok=True)
        self.ask("winecfg", "-v", "win10")
        # Rust extensions, such as pydantic's, need a function that Wine 8 lacks.
        random_source = self.prefix / "drive_c/windows/system32/bcryptprimitives.dll"
        if not random_source.exists():
            random_source.write_bytes(forwarding_dll("ProcessPrng", "advapi32.SystemFunction036"))
        if not (done.exists() and done.read_bytes().splitlines()[:2] == wanted.splitlines()[:2]):
            shutil.rmtree(self.venv, ignore_errors=True)
            self.ask(python, "-m", "venv", "--without-pip", f"Z:{self.venv}")
        version = self.ask(self.python, "-c", "import sys; print(*sys.version_info[:2], sep='.')").split()[-1]
        target = "--python-platform=windows", f"--python-version={version}", "--only-binary=:all:"
        place = f"--python={sys.executable}", f"--target={self.venv / 'Lib/site-packages'}"
        if status := subprocess.call(["uv", "pip", "install", "--quiet", *target, *place, *packages]):
            sys.exit(status)
        done.write_bytes(wanted)


def forwarding_dll(name: str, target: str) -> bytes:
    """A 64-bit DLL with no code, whose one export stands for another's (Microsoft's "PE Format")."""
    address, block = 0x1000, 0x200
    addresses, names, ordinals, texts = (address + offset for offset in (40, 44, 48, 50))
    exports = struct.pack("<12x7I", texts, 1, 1, 1, addresses, names, ordinals)
    exports += struct.pack("<IIH", texts + len(name) + 1, texts, 0) + f"{name}\0{target}\0".encode()
    headers = struct.pack("<2s58xI", b"MZ", 64)
    # x86-64, one section, and the flags of a DLL.
    headers += struct.pack("<4sHH12xHH", b"PE", 0x8664, 1, 240, 0x2022)
    # The base, the alignments, the least version of Windows, the sizes, and the console subsystem.
    headers += struct.pack("<H22xQIIH6xH6xII4xH", 0x20B, 0x180000000, address, block, 6, 6, 0x2000, block, 3)
    headers += struct.pack("<38xIII120x", 16, address, len(exports))
    headers += struct.pack("<8sIIII12xI", b".edata", len(exports), address, block, block, 0x40000040)
    return headers.ljust(block, b"\0") + exports.ljust(block, b"\0")


def main(arguments: Sequence[str]) -> int:
    if not arguments:
        refuse(__doc__)
    if not shutil.which("wine"):
        refuse("Wine is not installed. On Debian or Ubuntu, run: sudo apt install wine wine64")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    wine = Wine(Path(os.environ.get("WINE_HOME") or cache / "crosstrain-wine").expanduser().absolute())
    wine.prepare(find_python())
    process = wine.start(wine.python, *arguments)
    assert process.stdout
    try:
        with suppress(BrokenPipeError):
            while chunk := os.read(process.stdout.fileno(), 65536):
                os.write(sys.stdout.fileno(), chunk)
        process.stdout.close()
        return process.wait()
    except KeyboardInterrupt:
        wine.stop()
        return 130


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
