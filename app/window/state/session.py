"""All that one window holds: the draft, its project file and the runs.

Screens read it, and ask it for changes.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from PySide6.QtCore import QObject, QTimer, Signal

from bitlathe.app.jobs.failures import HOST
from bitlathe.app.jobs.messages import FindGpus, GpusFound, Inspected, Reply
from bitlathe.app.window.state.debounced import DebouncedTask
from bitlathe.app.window.state.draft import BLANK, HOST_EXPORTS, NO_GPUS, NOT_OF_THE_JOB, Draft, taken_output
from bitlathe.app.window.state.journals import Journals
from bitlathe.app.window.state.naming import absolute, export_name, located, unused_folder
from bitlathe.app.window.state.preferences import load_preferences, save_preferences
from bitlathe.app.window.state.remedies import Remedies
from bitlathe.app.window.state.runner import Runner
from bitlathe.app.window.state.sweeper import Sweeper
from bitlathe.app.window.threads.task import Task
from bitlathe.core.errors import Refused
from bitlathe.core.events import Failed
from bitlathe.core.project.file import Project, load_project, save_project
from bitlathe.core.project.history import data_folder
from bitlathe.core.project.hosts import checked_host, is_host_name
from bitlathe.core.project.runs import RunRecord, RunStore
from bitlathe.core.settings import Job
from bitlathe.core.system.cards import may_have_cards
from bitlathe.core.system.locations import is_local
from bitlathe.core.system.paths import real_path, refuse_users_file, require_unicode

DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEMO_ON_A_CPU = {"samples": 32, "seq_len": 256}
# These belong to the model that they were chosen for.
OF_ONE_MODEL = {"revision": None, "adapter": None, "allow": (), "trust_tokenizer_code": False}


@dataclass(frozen=True)
class Folders:
    data: Path  # preferences and the history of runs
    exports: Path  # where an export goes unless the user chooses

    @classmethod
    def usual(cls) -> "Folders":
        return cls(data_folder(), Path.home() / "bitlathe-exports")


class Session(QObject):
    changed = Signal()  # the draft, the project or the run on show
    asked_for = Signal(str)  # a screen, or a setting to reveal

    def __init__(self, parent: QObject, folders: Folders) -> None:
        super().__init__(parent)
        self.folders = folders
        self.preferences = load_preferences(folders.data / "preferences.json")
        self.runner = Runner(self, RunStore(folders.data / "runs"))
        self.journals = Journals(self.runner)
        self.sweeper = Sweeper(self, folders.data, self.runner)
        self.draft = Draft()
        self.remedies = Remedies(self)
        self.project: Path | None = None
        self.project_runs: list[str] = []
        self.shown: str | None = None  # the run on the Run and Result screens
        self._saved: tuple[Job, str | None] = BLANK, None
        self._suggest_in: Path | None = folders.exports  # None once the user has chosen the output
        self._on_host: set[Path] = set()  # folders that the host is known to have
        self.may_replace: Callable[[], bool] = lambda: True  # the draft's settings; the window asks the user
        self.inspection = Task(self)
        self.inspection.answered.connect(self._inspected)
        self.inspection.changed.connect(self._inspection_changed)
        self.runner.listed.connect(self._runs_changed)
        self.runner.began.connect(self._follow)
        self.runner.superseded.connect(self._show_successor)
        self.gpu_search = Task(self)  # only torch can tell which cards it can use, and the window never imports it
        self.gpu_search.answered.connect(self._gpus_found)
        self.survey = DebouncedTask(self)
        self.preview = DebouncedTask(self)
        self.scoring = DebouncedTask(self)
        self.survey.replied.connect(self._surveyed)
        self.preview.replied.connect(lambda reply: self.update(preview=reply))
        self.scoring.replied.connect(lambda reply: self.update(scoring=reply))
        self._move_to(self.preferences.host if is_host_name(self.preferences.host) else None)
        self._look_at_machine()
        with suppress(Refused):  # a history that cannot be written is reported when a run starts
            self.runner.find_left_run()
        self.sweeper.find_left_sweep()
        if self.runner.active or self.sweeper.worker:
            QTimer.singleShot(0, self, lambda: self.go("run" if self.runner.active else "sweep"))

    @property
    def modified(self) -> bool:
        unfiled = (self.runner.records[run].project != self.project for run in self._known_project_runs())
        job, host = self._saved
        return self.draft.job != job or (self.draft.host != host and bool(job.model)) or any(unfiled)

    @property
    def has_unsaved_settings(self) -> bool:
        """Whether the draft's settings are neither in its file nor in any run."""
        kept = (self._saved[0], *(record.job for record in self.runner.records.values()))
        settings = self.draft.job.model_dump(exclude=NOT_OF_THE_JOB)
        return all(job.model_dump(exclude=NOT_OF_THE_JOB) != settings for job in kept)

    @property
    def shown_record(self) -> RunRecord | None:
        return self.runner.records.get(self.shown or "")

    def go(self, place: str) -> None:
        self.asked_for.emit(place)

    def update(self, **parts: Any) -> None:
        draft = self.draft.changed(**parts)
        self.draft = draft.changed(neighbours=self._neighbours(draft))
        if self.draft.host:
            self.survey.want(self.draft.survey_request, self.draft.host)
        self.changed.emit()

    def change(self, **settings: Any) -> None:
        job = self.draft.job.model_copy(update=settings)
        if self.draft.own_run and job != self.draft.job:  # another export, which needs another folder
            self._suggest_in = self._suggest_in or job.output.parent
        if "output" in settings:
            self._suggest_in = None
        elif self._suggest_in and job.model:
            output = unused_folder(self._suggest_in, export_name(job), self.taken_folders(), self.draft.host)
            job = job.model_copy(update={"output": output})
        self.update(job=job)

    def export_into(self, folder: Path) -> None:
        """The export gets an unused name there, which follows the settings."""
        self._suggest_in = folder
        self.change()

    def choose_host(self, host: str | None) -> None:
        """None is this machine.

        The model and the data stay as they are named, and are looked for again.
        """
        if host != self.draft.host:
            self._move_to(host and checked_host(host))
            self.preferences.host = host
            self.save_preferences()
            job = self.draft.job.without_consent()  # the same path may hold other code there
            self.draft = replace(self.draft, job=job.model_copy(update={"device": "auto", "workers": 1}))
        self.reconnect()

    def reconnect(self) -> None:
        self.draft = replace(self.draft, survey=None)
        self.change_source()
        self._look_at_machine()

    def check_data(self, again: bool = False) -> None:
        """Draw from the user's own data as the run will.

        `again` repeats what failed, as it may have been mended.
        """
        draft = self.draft
        own = draft.preview_request if draft.recipe.calibrated and draft.job.calibration else None
        usable = draft.plan and draft.model and not draft.model.config_only
        for check, request, reply in (
            (self.preview, own, draft.preview),
            (self.scoring, draft.scoring_request, draft.scoring),
        ):
            if request and usable:
                check.want(request, draft.host)
                if again and not check.pending and (reply is None or reply.failure):
                    check.ask_again()

    def choose_model(self, model: str) -> None:
        model = located(model, self.draft.host)
        if model:
            cleared = {} if self.draft.job.model in ("", model) else OF_ONE_MODEL
            self.change_source(model=model, **cleared)

    def change_source(self, **settings: Any) -> None:
        """Change the model, its revision or its adapter, and read it again."""
        if settings.get("adapter"):
            settings["adapter"] = located(settings["adapter"], self.draft.host)
        job = self.draft.job
        if job.model and any(getattr(job, name) != value for name, value in settings.items()):
            # Another revision or adapter may bring other code.
            settings["trust_tokenizer_code"] = False
        self.draft = replace(self.draft, model=None, model_failure="")
        self._forget_data()
        self.change(**settings)
        if self.draft.job.model:
            self.inspection.start(self.draft.inspect_request, self.draft.host)

    def download(self) -> None:
        self.inspection.start(self.draft.inspect_request.model_copy(update={"download": True}), self.draft.host)

    def new_project(self) -> None:
        self._begin(BLANK, self.draft.host, None, [])

    def open_project(self, path: Path, consent: bool = False) -> list[str]:
        """Returns a sentence for each of its runs that cannot be shown.

        `consent` lets its tokenizer's code run.
        """
        path = absolute(path)
        project, runs, problems = load_project(path), [], []
        for log in project.runs:
            try:
                record = self.runner.adopt(log, project.host)
            except Refused as error:
                problems.append(str(error))
            else:
                self.runner.set_record(record.changed(project=path, project_log=log))
                runs.append(record.id)
        self._begin(project.job.model_copy(update={"trust_tokenizer_code": consent}), project.host, path, runs)
        self._remember(path)
        return problems

    def save_project(self, path: Path) -> None:
        """Runs that `bitlathe run` has added to the file meanwhile are kept."""
        path = absolute(path)
        if path != self.project:
            refuse_users_file(path, "this project's file", lambda _file: False)
        on_disk = load_project(path).runs if path == self.project and path.exists() else ()
        save_project(Project(self._job(), on_disk, self.draft.host), path)
        for record in (self.runner.records[run] for run in self._known_project_runs()):
            if record.project != path or record.project_log not in on_disk:
                self.runner.set_record(self.runner.store.file_in_project(record, path))
        self.project, self._saved = path, (self.draft.job, self.draft.host)
        self._remember(path)

    def enqueue(self) -> str:
        """The same job as an unfinished run is that run again, so that it resumes."""
        job, host = self._job(), self.draft.host
        rivals = self._neighbours(self.draft)
        if any(record.is_pending for record in rivals):
            raise taken_output(job.output)
        unfinished = (each for each in rivals if each.can_resume and each.job == job)
        again = next(unfinished, RunRecord(job=job, host=host))
        self.runner.enqueue(again.changed(project=self.project or again.project))
        self.project_runs = list(dict.fromkeys([*self.project_runs, again.id]))
        self.changed.emit()
        return again.id

    def start(self, run_id: str | None = None) -> None:
        """Start the draft, or resume a run."""
        run_id = run_id or self.enqueue()
        self.runner.start(run_id)
        self.show_run(run_id, "run" if run_id == self.runner.active else "runs")

    def start_demo(self) -> None:
        self.new_project()
        self.change(**({} if self.draft.machine.gpus or self.gpu_search.busy else DEMO_ON_A_CPU))
        self.choose_model(DEMO_MODEL)
        self._saved = self.draft.job, self.draft.host  # nothing of the user's would be lost
        self.start()

    def show_run(self, run_id: str, screen: str) -> None:
        self.shown = run_id
        self.changed.emit()
        self.go(screen)

    def duplicate(self, run_id: str) -> None:
        if not self.may_replace():
            return
        job, host = self.runner.records[run_id].job, self.runner.records[run_id].host
        self._visit(host)
        self._suggest_in = job.output.parent
        self.draft = replace(self.draft, job=job)
        self.choose_model(job.model)
        self.go("target")

    def save_preferences(self) -> None:
        save_preferences(self.preferences, self.folders.data / "preferences.json")

    def _job(self) -> Job:
        if not self.draft.job.model:
            raise Refused("Choose a model first.")
        require_unicode(self.draft.job.output, "output")
        return Job.checked(**dict(self.draft.job) | {"output": self.draft.output})

    def _neighbours(self, draft: Draft) -> tuple[RunRecord, ...]:
        outputs = {draft.output} if draft.host else {draft.output, real_path(draft.output)}
        records = self.runner.records.values()
        return tuple(each for each in records if each.host == draft.host and each.job.output in outputs)

    def _runs_changed(self) -> None:
        if self._neighbours(self.draft) != self.draft.neighbours:
            self.update()

    def taken_folders(self) -> set[Path]:
        host = self.draft.host
        outputs = {each.job.output for each in self.runner.records.values() if each.host == host}
        return outputs | self._on_host

    def _move_to(self, host: str | None) -> None:
        """Nothing that was learnt of one machine holds for another."""
        self._on_host = set()
        self._suggest_in = HOST_EXPORTS if host else self.folders.exports
        self.draft = replace(self.draft, host=host, machine=NO_GPUS, survey=None)
        self._forget_data()
        self.survey.forget()

    def _visit(self, host: str | None) -> None:
        if host != self.draft.host:
            self._move_to(host)
            self._look_at_machine()

    def _look_at_machine(self) -> None:
        if host := self.draft.host:
            self.survey.want(self.draft.survey_request, host)
            self.survey.ask_again()
        if host or may_have_cards():
            self.gpu_search.start(FindGpus(if_any_card=True), host)
        else:
            self.gpu_search.cancel()

    def _forget_data(self) -> None:
        self.draft = replace(self.draft, preview=None, scoring=None)
        self.preview.forget()
        self.scoring.forget()

    def _known_project_runs(self) -> list[str]:
        return [run for run in self.project_runs if run in self.runner.records]

    def _begin(self, job: Job, host: str | None, path: Path | None, runs: list[str]) -> None:
        self.project = path
        self.project_runs = runs
        self._saved = (job, host)
        self._visit(host)
        self._suggest_in = None if path else HOST_EXPORTS if host else self.folders.exports
        self.shown = runs[-1] if runs else self.runner.active
        self.inspection.cancel()
        self.draft = replace(self.draft, job=job, neighbours=())
        self.change_source()

    def _remember(self, path: Path) -> None:
        self.preferences.remember(path)
        self.save_preferences()
        self.changed.emit()

    def _follow(self, run_id: str) -> None:
        """The queue's next run comes on show, unless the user is reading another."""
        if self.shown is None:
            self.shown = run_id
            self.changed.emit()

    def _show_successor(self, earlier: str, later: str) -> None:
        if self.shown == earlier:
            self.shown = later
            self.changed.emit()

    def _inspected(self, model: Inspected) -> None:
        self.update(model=model, model_failure="")

    def _inspection_changed(self) -> None:
        if not self.inspection.busy or self.inspection.phase is None:
            failure = self.inspection.failure
            self.update(model_failure=self._explained(failure) if failure else "")

    def _explained(self, failure: Failed) -> str:
        host = self.draft.host
        if not host or failure.setting == HOST:
            return failure.message
        here = f" Models are not sent from this machine: copy it to {host}, or give its Hub id."
        missing = is_local(self.draft.job.model) and failure.message.startswith("There is no folder")
        return f"On {host}: {failure.message}{here if missing else ''}"

    def _surveyed(self, reply: Reply) -> None:
        self.draft = replace(self.draft, survey=reply)
        if room := self.draft.room:
            self._on_host |= {self.draft.survey_request.output.parent / name for name in room.neighbours}
        if any(record.job == self.draft.job for record in self.runner.records.values()):
            self.update()  # it has been started, so the folder is its own
        else:
            self.change()

    def _gpus_found(self, found: GpusFound) -> None:
        self.update(machine=found)
