"""Set up .venv if it needs it, then start rlhf-nb.

python start.py run      run the course
python start.py lab      open the course in JupyterLab
python start.py test     run the tests; further arguments go to pytest
python start.py ARGS     anything else goes to rlhf-nb
"""

# Standard library only, in syntax old enough for an old Python to reach the version check.
import hashlib
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
OLDEST, NEWEST = (3, 11), (3, 14)  # what the pinned packages have builds for
CPU_INDEX = "https://download.pytorch.org/whl/cpu"  # PyTorch's own
# Left by NVIDIA's driver, natively and in WSL, and by ROCm. Not /dev/kfd: any Ryzen laptop has it.
GPU_FILES = ("/dev/nvidiactl", "/proc/driver/nvidia", "/usr/lib/wsl/lib/nvidia-smi", "/opt/rocm")
GPU_PROGRAMS = ("nvidia-smi", "rocminfo")


def problem(python: "tuple[int, int]", system: str, machine: str, release: str) -> "str | None":
    """Why the pinned set cannot be installed here. `release` is macOS's or glibc's version."""
    if not OLDEST <= python <= NEWEST:
        return (
            f"This is Python {python[0]}.{python[1]}; rlhf-nb needs 3.11 to 3.14. "
            "Install one from python.org and start with it, as in: python3.11 start.py run"
        )
    version = tuple(int(part) for part in release.split(".")[:2] if part.isdigit())
    if system == "Darwin" and machine != "arm64":
        return (
            "PyTorch has no build for Intel Macs or for an Intel Python under Rosetta. "
            "On Apple silicon install an arm64 Python; otherwise use a Linux machine or container."
        )
    if system == "Darwin" and version < (14,):
        return f"PyTorch needs macOS 14 or newer, and this is {release}. Update macOS."
    if system == "Linux" and version < (2, 28):
        return "PyTorch needs Linux with glibc 2.28 or newer. Use a recent Debian or Ubuntu."
    builds = ["Darwin arm64", "Linux x86_64", "Linux aarch64", "Windows AMD64"]
    if f"{system} {machine}" not in builds:
        return (
            f"PyTorch has no build for {system} {machine}. Use a 64-bit Python on one of: "
            f"{', '.join(builds)}. On Windows for Arm, use WSL."
        )
    return None


def succeeds(*command: "str | Path", quiet: bool = False) -> bool:
    # Progress goes to stderr, which leaves stdout to the command that the user asked for.
    output = subprocess.DEVNULL if quiet else sys.stderr
    try:
        return subprocess.call(list(map(str, command)), stdout=output, stderr=output) == 0
    except OSError:
        return False


def forget_half_installed() -> None:
    """pip takes a package that it was killed in the middle of for a whole one."""
    for pattern in ("lib/python*/site-packages/*.dist-info", "Lib/site-packages/*.dist-info"):
        for info in list(VENV.glob(pattern)):
            if not ((info / "INSTALLER").exists() and (info / "RECORD").exists()):
                shutil.rmtree(info)


def pip_has_own_sources() -> bool:
    """Whether a configuration file or a PIP_ variable tells pip where to look for packages."""
    settings = subprocess.run(
        [str(PYTHON), "-m", "pip", "config", "list"],
        capture_output=True,
        env={**os.environ, "PIP_QUIET": "0"},  # a quiet pip lists nothing
    ).stdout
    return bool(re.search(rb"^[^=\n]*(index-url|no-index|find-links)=", settings, re.M))


def choose_torch(system: str) -> str:
    """Install the CPU build where pip's usual one would waste several GB. Returns the choice."""
    pin = re.search(r'"(torch==[^"]+)"', (ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    if succeeds(PYTHON, "-m", "pip", "show", "torch", quiet=True):
        return "already in .venv"
    if pip_has_own_sources():
        return "from where your pip settings say"
    if system != "Linux" or not pin:
        return "the usual build"
    if any(map(os.path.exists, GPU_FILES)) or any(map(shutil.which, GPU_PROGRAMS)):
        return "the usual build (several GB), as this machine has a GPU"
    # Its dependencies come with the rest, from the usual index. Give up soon if there is no answer.
    options = "--no-deps --no-input --disable-pip-version-check --retries 1 --timeout 10".split()
    if succeeds(PYTHON, "-m", "pip", "install", *options, "--index-url", CPU_INDEX, pin[1]):
        return "the small CPU build, as no GPU was found"
    forget_half_installed()
    return "the usual build (several GB), as the CPU build could not be installed"


def install(extras: str) -> None:
    system = platform.system()
    release = platform.mac_ver()[0] if system == "Darwin" else platform.libc_ver()[1]
    machine = platform.machine() if sys.maxsize > 2**32 else "32-bit"
    reason = problem(sys.version_info[:2], system, machine, release)
    if reason:
        sys.exit(reason)
    print(f"Setting up {VENV}. The first time takes some minutes.", file=sys.stderr, flush=True)
    in_step = f"import sys; sys.exit(not {OLDEST} <= sys.version_info[:2] <= {NEWEST})"
    if not ((VENV / "pyvenv.cfg").exists() and succeeds(PYTHON, "-c", in_step, quiet=True)):
        if not succeeds(sys.executable, "-m", "venv", "--clear", "--without-pip", VENV):
            sys.exit(f"Could not create {VENV}. Is the folder writable?")
    forget_half_installed()
    if not succeeds(PYTHON, "-m", "pip", "--version", quiet=True):
        if not succeeds(PYTHON, "-m", "ensurepip", "--default-pip"):
            sys.exit("This Python has no pip. On Debian or Ubuntu: sudo apt install python3-venv")
    print(f"PyTorch: {choose_torch(system)}.", file=sys.stderr, flush=True)
    if not succeeds(PYTHON, "-m", "pip", "install", "--editable", f"{ROOT}{extras}"):
        sys.exit(
            "The install failed; pip says why above. Check the network and the free disk space, "
            "then run the same command again: it goes on from where it stopped."
        )


def prepare(testing: bool) -> None:
    """Install, unless a finished install of this pyproject.toml in this place left its stamp."""
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + bytes(ROOT)).digest()
    stamps = [VENV / "ready-to-run"] + ([VENV / "ready-to-test"] if testing else [])

    def ready() -> bool:
        return PYTHON.exists() and all(s.exists() and s.read_bytes() == wanted for s in stamps)

    if ready():
        return
    with open(__file__, "rb") as lock:
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(lock, fcntl.LOCK_EX)  # a second start waits for the first's install
            except OSError:
                pass  # some network file systems have no locks
        if not ready():
            install("[test]" if testing else "")
            for stamp in stamps:
                stamp.write_bytes(wanted)


def main(arguments: "list[str]") -> int:
    if arguments in ([], ["-h"], ["--help"]):
        print(__doc__)
        return 0
    testing = arguments[0] == "test"
    try:
        prepare(testing)
    except KeyboardInterrupt:
        sys.exit("\nStopped. The same command goes on from here.")
    os.environ["PATH"] = str(PYTHON.parent) + os.pathsep + os.environ.get("PATH", "")
    command = [str(PYTHON), "-P", "-m", "rlhf_nb", *arguments]
    if testing:
        os.chdir(ROOT)
        command = [str(PYTHON), "-m", "pytest", *arguments[1:]]
    if os.name != "nt":
        os.execv(PYTHON, command)  # so that signals go straight to it
    signal.signal(signal.SIGINT, lambda *_: None)  # the console sends Ctrl-C to both of us
    return subprocess.call(command)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
