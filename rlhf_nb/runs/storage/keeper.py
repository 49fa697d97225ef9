"""The writing side of a run: its folder, its logs and what it pushes."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, TypeVar

from rlhf_nb.errors import InputError, explained
from rlhf_nb.files import atomic, public_name
from rlhf_nb.runs import processes
from rlhf_nb.runs.lessons.common import INPUTS, Settings, Training
from rlhf_nb.runs.paths import without_function
from rlhf_nb.runs.storage.folder import Folder, fingerprint
from rlhf_nb.runs.storage.hub import check_push, push, write_card
from rlhf_nb.runs.storage.trackers import Tracker

T = TypeVar("T")
S = TypeVar("S", bound=Settings, covariant=True)


class Keeper(Generic[S]):
    """All that a stage needs of its run."""

    def __init__(self, lesson: str, settings: S) -> None:
        self.lesson, self.settings = lesson, settings
        self.push_to = settings.push_to if isinstance(settings, Training) else None
        if self.push_to:
            check_push(self.push_to)
        self.folder = settings.output_dir / lesson
        self._failed_push: InputError | None = None
        self._tracker = Tracker(settings, self.folder)
        self._folder = Folder(self.folder)
        stored = settings.model_dump(mode="json")
        self.resuming = processes.on_main(
            lambda: self._folder.open(stored, _local_inputs(settings, self.folder))
        )

    def write(self, work: Callable[[], T]) -> T:
        """Do work that writes the folder: in the first process only, and holding the lock."""

        def locked() -> T:
            self._folder.claim()
            failure = f"Could not write in {self.folder}"
            with explained(failure, OSError, remedy="Mend that, then resume."):
                return work()

        return processes.on_main(locked)

    def save(self, model: Any, name: str) -> Path:
        """Save a model under this name in the run's folder."""

        def work() -> None:
            with atomic(self.folder / name) as draft:
                model.save(draft)

        self.write(work)
        return self.folder / name

    def log(self, stage: str, stats: dict[str, Any]) -> None:
        if processes.rank() == 0:
            self._tracker.log(stage, stats)

    def push(self, name: str, kind: Any = "model") -> None:
        """Give a saved result its card and, if `push_to` is set, send it to the Hub.

        A failure does not stop the run: `finish` raises it, once all is saved.
        """
        s, folder = self.settings, self.folder / name
        facts: dict[str, Any] = {k: ", ".join(map(public_name, v)) for k, v in _inputs(s).items()}
        facts |= {"lesson": self.lesson, "profile": s.profile, "seed": s.seed}

        def work() -> None:
            write_card(folder, kind=kind, title=f"rlhf-nb {self.lesson}: {name}", facts=facts)
            if self.push_to:
                print(f"Pushed to {push(folder, self.push_to, kind=kind)}")

        try:
            self._failed_push = None
            self.write(work)
        except InputError as error:
            self._failed_push = error
            print(error)

    def give_back(self) -> None:
        """After refused input: if nothing was trained, the run that was moved aside returns."""
        self._folder.give_back()

    def release(self) -> None:
        """Let go of the folder's lock. The next write takes it again."""
        self._folder.release()


def _inputs(settings: Settings) -> dict[str, list[str]]:
    return {k: [v] if isinstance(v, str) else v for k, v in settings if k in INPUTS and v}


def _local_inputs(settings: Settings, folder: Path) -> dict[str, str]:
    """A fingerprint for each setting that names something on this machine."""
    used = {}
    for name, named in _inputs(settings).items():
        paths = [Path(without_function(each)) for each in named]
        if any(path.is_relative_to(folder) for path in paths):
            raise InputError(
                f"{name} lies in {folder}, which this run would replace. Choose another output_dir."
            )
        if prints := [fingerprint(path) for path in paths if path.is_absolute()]:
            used[name] = "+".join(prints)
    return used
