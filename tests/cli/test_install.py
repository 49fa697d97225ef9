"""The ways in. Nothing here downloads: the installs borrow this environment's packages."""

import os
import runpy
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[2]
PINS = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"][
    "dependencies"
]
START = runpy.run_path(str(ROOT / "start.py"))

# A project with no dependencies, whose build counts its calls and can be made to fail.
BACKEND = """\
import pathlib, zipfile
def build_editable(directory, *_, **__):
    assert not pathlib.Path("offline").exists()
    with open("builds", "a") as builds:
        builds.write("x")
    with zipfile.ZipFile(f"{directory}/toy-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("rlhf_nb.py", "import sys; print(sys.argv[1:]); sys.exit(7)")
        wheel.writestr("toy-1.dist-info/METADATA", "Metadata-Version: 2.1\\nName: toy\\nVersion: 1")
        wheel.writestr("toy-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true")
        wheel.writestr("toy-1.dist-info/RECORD", "")
    return "toy-1-py3-none-any.whl"
"""


def call(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)


def succeed(*command, **options):
    result = call(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_conda_file_has_the_same_pins_and_nothing_tied_to_a_platform():
    conda = yaml.safe_load((ROOT / "environment.yml").read_text(encoding="utf-8"))
    assert conda["dependencies"] == ["python=3.11", "pip", {"pip": [*PINS, "-e ."]}]
    assert conda["channels"] == ["conda-forge", "nodefaults"] and "prefix" not in conda


@pytest.mark.parametrize(
    ("system", "machine", "wanted"),
    [("linux", "x86_64", True), ("darwin", "arm64", True), ("win32", "AMD64", True),
     ("darwin", "x86_64", False), ("linux", "ppc64le", False)],
)  # fmt: skip
def test_bitsandbytes_is_asked_for_only_where_it_has_a_build(system, machine, wanted):
    [pin] = [Requirement(pin) for pin in PINS if pin.startswith("bitsandbytes")]
    assert pin.marker.evaluate({"sys_platform": system, "platform_machine": machine}) == wanted


@pytest.mark.parametrize(
    ("computer", "remedy"),
    [
        (((3, 10), "Linux", "x86_64", "2.36"), "3.11 to 3.14"),
        (((3, 15), "Linux", "x86_64", "2.36"), "3.11 to 3.14"),
        (((3, 12), "Linux", "x86_64", "2.17"), "glibc 2.28"),
        (((3, 12), "Linux", "x86_64", ""), "glibc 2.28"),
        (((3, 12), "Darwin", "x86_64", "15.1"), "arm64 Python"),
        (((3, 12), "Darwin", "arm64", "13.6.1"), "Update macOS"),
        (((3, 12), "Windows", "32-bit", ""), "64-bit Python"),
        (((3, 11), "Linux", "aarch64", "2.28"), None),
        (((3, 14), "Darwin", "arm64", "14.0"), None),
        (((3, 13), "Windows", "AMD64", ""), None),
    ],
)
def test_start_names_the_remedy_for_a_computer_without_builds(computer, remedy):
    problem = START["problem"](*computer)
    assert remedy in problem if remedy else problem is None


def test_start_recovers_from_a_broken_install_and_then_installs_no_more(tmp_path):
    shutil.copy(ROOT / "start.py", tmp_path)
    (tmp_path / "backend.py").write_text(BACKEND, encoding="utf-8")
    project = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    (tmp_path / "pyproject.toml").write_text(project, encoding="utf-8")
    (tmp_path / ".venv").mkdir()  # as left by a start that was killed at once
    (tmp_path / "offline").touch()

    def start():
        env = {**os.environ, "PIP_NO_INDEX": "1", "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
        return call(sys.executable, tmp_path / "start.py", "run", "a b", env=env)

    failed = start()
    assert failed.returncode == 1 and "run the same command again" in failed.stderr
    [pip] = (tmp_path / ".venv").rglob("pip-*.dist-info")
    (half := pip.with_name("half-1.dist-info")).mkdir()
    (tmp_path / "offline").unlink()
    for result in (start(), start()):
        assert (result.returncode, result.stdout) == (7, "['run', 'a b']\n"), result.stderr
    assert (tmp_path / "builds").read_text(encoding="utf-8") == "x" and not half.exists()


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_package_lays_out_and_runs_the_course_anywhere(course, tmp_path, way):
    source, site, home = course.root, tmp_path / "site", tmp_path / "home"
    for name in ("rlhf_nb", "notebooks", "data", "docs"):
        shutil.copytree(ROOT / name, source / name, dirs_exist_ok=True)
    for file in [
        *ROOT.glob("*.md"),
        ROOT / "pyproject.toml",
        ROOT / "LICENSE",
        ROOT / ".gitignore",
    ]:
        shutil.copy(file, source)
    course.write("foundations", "import rlhf_nb.errors as e; print(e.__file__)")
    if way == "wheel":
        succeed(sys.executable, "-m", "build", "--wheel", "--no-isolation")
        [package] = (source / "dist").iterdir()
    elif not shutil.which("git"):
        pytest.skip("git is not installed")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
            succeed("git", *identity, *step)
        package = f"git+{source.as_uri()}"
    borrow = ["--no-deps", "--no-index", "--no-build-isolation", "--no-compile"]
    succeed(sys.executable, "-m", "pip", "install", *borrow, "--target", site, package)

    def rlhf_nb(*arguments, cwd=tmp_path):
        command = shutil.which("rlhf-nb", path=site / "bin")
        return succeed(command, *arguments, cwd=cwd, env={**os.environ, "PYTHONPATH": str(site)})

    rlhf_nb("init", home)
    laid_out = ("notebooks/*.ipynb", "data/*.*", "docs/*.md")
    for file in (file for pattern in laid_out for file in source.glob(pattern)):
        assert (home / file.relative_to(source)).read_bytes() == file.read_bytes()
    mine = home / "notebooks" / "00_foundations.ipynb"
    mine.write_bytes(mine.read_bytes().replace(b"print(", b"print('mine', "))
    assert f"Kept your {mine}" in rlhf_nb("init", home)

    # Inside the laid-out course the learner's copy runs; anywhere else, the package's.
    cwd, root = (home / "notebooks", home) if way == "wheel" else (tmp_path, tmp_path)
    printed = rlhf_nb("run", "foundations", "--profile", "tiny", cwd=cwd)
    assert str(site) in printed and (f"mine {site}" in printed) == (way == "wheel")
    assert (root / "runs" / "tiny" / "foundations" / "report.html").exists()
