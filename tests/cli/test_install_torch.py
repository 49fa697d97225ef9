"""Which PyTorch start.py installs. A real pip runs, and every index is a folder or loopback."""

import importlib.util
import os
import socket
import venv
import zipfile
from pathlib import Path

import pip
import pytest

ROOT = Path(__file__).resolve().parents[2]
pytestmark = pytest.mark.skipif(os.name == "nt", reason="the stand-in machine is a Unix one")


def wheel(folder, name, version, needs=""):
    folder.mkdir(parents=True, exist_ok=True)
    path, info = folder / f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    with zipfile.ZipFile(path, "w") as file:
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        file.writestr(f"{info}/METADATA", metadata + (needs and f"Requires-Dist: {needs}\n"))
        file.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        file.writestr(f"{info}/RECORD", "")
    (folder / "index.html").write_text(f'<a href="{path.name}">it</a>', encoding="utf-8")
    return path


@pytest.fixture
def start(tmp_path, monkeypatch):
    """start.py on a Linux machine with no GPU and no pip settings, in a project that pins torch."""
    spec = importlib.util.spec_from_file_location("start", ROOT / "start.py")
    start = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(start)
    start.ROOT, start.VENV = tmp_path, tmp_path / ".venv"
    start.PYTHON = start.VENV / "bin" / "python"
    start.CPU_INDEX = (tmp_path / "cpu").as_uri()
    start.GPU_FILES = (tmp_path / "nvidiactl",)
    start.problem = lambda *_: None
    monkeypatch.setattr(start.platform, "system", lambda: "Linux")

    (tmp_path / "pyproject.toml").write_text('dependencies = ["torch==2.0"]', encoding="utf-8")
    wheel(tmp_path / "cpu" / "torch", "torch", "2.0+cpu", needs="sympy")
    wheel(tmp_path / "usual", "torch", "2.0", needs="sympy")
    wheel(tmp_path / "usual", "sympy", "1")

    venv.create(start.VENV, symlinks=True)
    [site] = start.VENV.glob("lib/*/site-packages")
    (site / "pip").symlink_to(Path(pip.__file__).parent)
    for name in [name for name in os.environ if name.startswith(("PIP_", "PYTHONPATH"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)  # pip then reads no file at all
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("no_proxy", "*")

    def succeeds(*command, real=start.succeeds, **options):
        if "--editable" in command:  # the project's install, with a folder for the usual index
            command = (*command[:-2], "--no-index", "-f", tmp_path / "usual", "torch==2.0")
        return real(*command, **options)

    start.succeeds = succeeds
    return start


@pytest.fixture
def install(start, capfd):
    """Installs, and returns torch's version with the line that announced it."""

    def install():
        start.install("")
        [line] = [x for x in capfd.readouterr().err.splitlines() if x.startswith("PyTorch: ")]
        sympy, torch = sorted(info.stem for info in start.VENV.glob("lib/*/*/*.dist-info"))
        assert sympy == "sympy-1"
        return torch.removeprefix("torch-"), line

    return install


def test_linux_without_a_gpu_gets_the_cpu_build_and_its_dependencies_from_the_usual_index(install):
    assert install() == ("2.0+cpu", "PyTorch: the small CPU build, as no GPU was found.")


def test_an_index_that_cannot_be_reached_leaves_the_usual_build(start, install):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        start.CPU_INDEX = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        version, line = install()
    assert version == "2.0" and "could not be installed" in line


def test_a_damaged_cpu_build_leaves_the_usual_one(install, tmp_path):
    wheel(tmp_path / "cpu" / "torch", "torch", "2.0+cpu").write_bytes(b"cut short")
    version, line = install()
    assert version == "2.0" and "could not be installed" in line


def test_a_build_that_is_already_there_is_kept(start, install, tmp_path):
    own = wheel(tmp_path / "own", "torch", "2.0+rocm", needs="sympy")
    assert start.succeeds(start.PYTHON, "-m", "pip", "install", "--no-index", "--no-deps", own)
    assert install() == ("2.0+rocm", "PyTorch: already in .venv.")


@pytest.fixture
def choice(start):
    """The choice alone, on a machine where nothing may be installed for it."""

    def succeeds(*command, **_):
        assert "install" not in command
        return False

    start.succeeds = succeeds
    return start.choose_torch


@pytest.mark.parametrize("sign", ["nvidiactl", "nvidia-smi", "rocminfo"])
def test_a_gpu_keeps_the_usual_build(choice, tmp_path, sign):
    (tmp_path / sign).touch(0o755)
    assert "has a GPU" in choice("Linux")


@pytest.mark.parametrize("system", ["Darwin", "Windows"])
def test_other_systems_keep_the_usual_build(choice, system):
    assert choice(system) == "the usual build"


@pytest.mark.parametrize("name", ["INDEX_URL", "EXTRA_INDEX_URL", "FIND_LINKS", "NO_INDEX"])
def test_a_variable_that_tells_pip_where_to_look_is_obeyed(choice, monkeypatch, tmp_path, name):
    monkeypatch.setenv(f"PIP_{name}", "1" if name == "NO_INDEX" else tmp_path.as_uri())
    assert "your pip settings" in choice("Linux")


def test_so_is_a_configuration_file_even_if_it_silences_pip(choice, monkeypatch, tmp_path):
    file = tmp_path / "pip.conf"
    file.write_text(f"[global]\nquiet = 1\n[install]\nfind_links = {tmp_path}", encoding="utf-8")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(file))
    assert "your pip settings" in choice("Linux")


def test_the_cpu_build_is_asked_for_at_the_version_that_the_project_pins(start):
    commands = []
    start.ROOT, start.succeeds = ROOT, lambda *command, **_: commands.append(command)
    start.choose_torch("Linux")
    pin = commands[-1][-1]
    assert pin.startswith("torch==")
    assert f"pip install {pin} " in (ROOT / "docs" / "install.md").read_text(encoding="utf-8")
