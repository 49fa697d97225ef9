"""Where the course is: its notebooks, its data and the folder that its runs go under."""

from collections.abc import Sequence
from pathlib import Path

from rlhf_nb.errors import InputError, nearest
from rlhf_nb.runs.lessons import COURSE, LESSONS

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the course inside the package; a checkout has it alongside.
ORIGINAL = _PACKAGE / "_course" if (_PACKAGE / "_course").is_dir() else _PACKAGE.parent


def holds_course(folder: Path) -> bool:
    """Whether `folder` is a checkout or was laid out by `init`."""
    return any((folder / "notebooks" / LESSONS[name].notebook).is_file() for name in COURSE)


def course_root() -> Path:
    """The nearest course at or above the working directory.

    Failing that, the checkout that the package is installed from; after a wheel install, the
    working directory, so that runs never land among the installed packages.
    """
    here = Path.cwd()
    for folder in (here, *here.parents):
        if holds_course(folder):
            return folder
    return ORIGINAL if ORIGINAL == _PACKAGE.parent else here


def check_name(name: str) -> None:
    """Refuse anything but a notebook's short name."""
    if name not in LESSONS:
        raise InputError(
            f"There is no lesson {name!r}. Did you mean {nearest(name, LESSONS)!r}? "
            f"The names are {', '.join(LESSONS)}."
        )


def in_order(names: Sequence[str]) -> list[str]:
    """The named lessons, once each, in course order, since later ones read earlier ones' output.

    No names means the whole course.
    """
    for name in names:
        check_name(name)
    return [name for name in LESSONS if name in (names or COURSE)]


def notebook_path(name: str) -> Path:
    """The notebook with this short name: the learner's copy if there is one, else the package's."""
    check_name(name)
    return _find(Path("notebooks", LESSONS[name].notebook))


def data_file(name: str) -> Path:
    """A file under `data/`: the learner's copy if there is one, else the package's."""
    return _find(Path("data", name))


def _find(relative: Path) -> Path:
    root = course_root()
    # A stray data/ in some other working directory must not stand in for the course's.
    for base in (root, ORIGINAL) if holds_course(root) else (ORIGINAL,):
        if (base / relative).exists():
            return base / relative
    raise InputError(f"The course has no {relative.as_posix()}. Looked in {root} and {ORIGINAL}.")
