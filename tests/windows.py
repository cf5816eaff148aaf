"""Run the tests that need no extras on a Windows build of CPython, under Wine.

    python tests/windows.py [PYTEST ARGUMENTS]

It needs `wine` and `micromamba` on the PATH, and keeps about 2 GB in .venv-windows/. Wine allows a
colon in a name and replaces a read-only file, so the tests say nothing of those.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / ".venv-windows"
PYTHON = "3.12"
# Pip judges a requirement's marker by this system, so what pytest needs on Windows is named too.
PACKAGES = ["numpy", "protobuf", "crc32c", "pillow", "pytest", "hypothesis", "colorama"]
NEED_EXTRAS = ["tests/interop", "tests/integrations", "tests/pytorch"]


def main():
    if missing := [name for name in ("wine", "micromamba") if not shutil.which(name)]:
        sys.exit(f"Install {' and '.join(missing)} first.")
    python = FOLDER / "python"
    variables = os.environ | {
        "WINEPREFIX": str(FOLDER / "wine"),
        "WINEPATH": f"Z:{python};Z:{python}/Library/bin",
        "WINEDEBUG": "-all",
        # Show no dialog, and take Microsoft's C runtime, since Wine's lacks calls that NumPy makes.
        "WINEDLLOVERRIDES": "mscoree,mshtml=;winedbg.exe=d;ucrtbase=n,b",
        "LANG": "C.UTF-8",
    }
    variables.setdefault("TFRECORD_EXAMPLES", "3")  # Files are slow to open under Wine.
    if not (FOLDER / "ready").exists():
        shutil.rmtree(FOLDER, ignore_errors=True)
        install_python(python)
        subprocess.run(["wine", "winecfg", "-v", "win10"], env=variables, check=True)
        (FOLDER / "ready").touch()

    command = ["wine", python / "python.exe", "-m", "pytest", "-q"]
    command += [f"--ignore={folder}" for folder in NEED_EXTRAS] + sys.argv[1:]
    # Under Wine, Python starts only if its standard streams are pipes.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=ROOT, env=variables, **pipes) as process:
        process.stdin.close()
        while output := process.stdout.read1():
            os.write(sys.stdout.fileno(), output)
    return process.returncode


def install_python(folder):
    create = ["micromamba", "create", "--quiet", "--yes", "--platform=win-64", f"--prefix={folder}"]
    only_conda_forge = ["--override-channels", "--channel=conda-forge"]
    subprocess.run([*create, *only_conda_forge, f"python={PYTHON}"], check=True)
    # Packages for any system are unpacked in `lib`, which Wine would confuse with `Lib`.
    shutil.rmtree(folder / "lib", ignore_errors=True)
    # The `platform` module would use this, and it makes a call that Wine 8 lacks.
    (folder / "DLLs" / "_wmi.pyd").unlink()
    with tempfile.TemporaryDirectory() as wheels:
        download = [sys.executable, "-m", "pip", "download", "--quiet", f"--dest={wheels}"]
        for_windows = ["--platform=win_amd64", f"--python-version={PYTHON}", "--only-binary=:all:"]
        subprocess.run([*download, *for_windows, *PACKAGES], check=True)
        for wheel in Path(wheels).iterdir():
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(folder / "Lib" / "site-packages")
    (folder / "Lib" / "site-packages" / "project.pth").write_text(f"Z:{ROOT}\n", "utf-8")


if __name__ == "__main__":
    sys.exit(main())
