"""The simple path's answer: what will be made, its size, whether it fits, and how long that takes."""

from PySide6.QtWidgets import QWidget

from bitlathe.app.window.state.draft import DECODED, NO_WEIGHTS, OWN_RUN, Draft
from bitlathe.app.window.state.session import Session
from bitlathe.app.window.state.simple_path import SimplePath
from bitlathe.app.window.state.wording import in_window_words
from bitlathe.app.window.widgets.basics import STRETCH, button, column, one_line, panel, paragraph, row
from bitlathe.app.window.widgets.notices import Banner, Busy
from bitlathe.app.window.widgets.readouts import FigureBox
from bitlathe.core.errors import Refused
from bitlathe.core.planning.plan import Plan
from bitlathe.core.planning.recommendation import Recommendation
from bitlathe.core.planning.speed import TokenRate, roughly
from bitlathe.core.report.wording import plural
from bitlathe.core.system.disk import describe_bytes

TIPS = {
    "Size": "The export's weights on disk, beside the original's.",
    "Fits": "Whether the memory where it will run holds it, with room for a conversation. An estimate.",
    "Speed": "A token is about three quarters of a word. For one person; an estimate until Verify has measured it.",
    "Time to make": "A rough estimate from the arithmetic. Try one block, on Review, measures it.",
}
FITS = {True: "Yes", False: "No", None: "Not known"}
NOT_YET = "Choose a model, and one recommendation appears here, with its size and how long it takes to make."


class Recommended(QWidget):
    def __init__(self, session: Session, path: SimplePath) -> None:
        super().__init__()
        self._session, self._path = session, path
        self.heading = one_line("", "figure")
        self.words = paragraph()
        self.take = button("Use the recommendation", path.take, "link")
        self.figures = {name: FigureBox(name, tip) for name, tip in TIPS.items()}
        self._figures = panel(row(*((figure, 1) for figure in self.figures.values())))
        self._figures.setContentsMargins(0, 6, 0, 0)
        self._repair = button("Open in Repair", lambda: session.go("repair"))
        self._review = button("See Review", lambda: session.go("review"))
        self.notice = Banner(self._repair, self._review)
        busy = Busy(session.inspection, "Reading the model…")
        top = row((self.heading, 1), self.take)
        self.setLayout(column(top, self.words, busy, self.notice, STRETCH, self._figures, spacing=5))

    def refresh(self) -> bool:
        """The result is whether what is shown can be started."""
        draft, answer = self._session.draft, self._path.recommendation()
        settled = answer is not None and not self._path.pending
        taken = answer if isinstance(answer, Recommendation) and self._path.is_taken(answer) else None
        plan = draft.plan if settled and not isinstance(answer, Refused) else None
        self.take.setVisible(settled and isinstance(answer, Recommendation) and not taken)
        if isinstance(answer, Refused):
            self._say("No recommendation", in_window_words(str(answer)))
        elif not settled:
            is_coming = bool(draft.job.model) and (draft.is_source or not draft.model) and not draft.model_problem
            self._say("Working it out…" if is_coming else "The recommendation", "" if draft.job.model else NOT_YET)
        elif taken:
            self._say(
                f"{'Nothing fits. The smallest' if taken.fits is False else 'Recommended'}: {taken.title}", taken.words
            )
        elif answer:
            recipe = draft.recipe
            words = f"They were set in the wizard or the project. For the answers above, {answer.title} is recommended."
            self._say(f"Your own settings: {recipe.format.title}, for {recipe.engine.title}", words)
        self._show_figures(plan, taken)
        self._show_notice(draft, plan is not None or bool(settled and draft.target_problem))
        return plan is not None and draft.can_run

    def _say(self, heading: str, words: str) -> None:
        self.heading.setText(heading)
        self.words.setText(words)
        self.words.setVisible(bool(words))

    def _show_figures(self, plan: Plan | None, taken: Recommendation | None) -> None:
        draft, figures = self._session.draft, self.figures
        for figure in figures.values():
            figure.set()
        if plan is None or draft.model is None:
            return
        original = draft.model.weight_bytes or plan.original_bytes
        figures["Size"].set(describe_bytes(plan.size_bytes), f"the original is {describe_bytes(original)}")
        fit = plan.fit
        room = (
            f"needs {describe_bytes(fit.needed_bytes)} of {describe_bytes(fit.memory_bytes)}"
            if fit.memory_bytes
            else ""
        )
        if plan.loads:
            figures["Fits"].set(FITS[fit.fits if fit.memory_bytes else None], room)
        if taken and taken.rate:
            figures["Speed"].set(describe_speed(taken.rate), "tokens a second")
        if seconds := self._path.seconds():
            where = "on the graphics card" if draft.gpu else "on the processor"
            where += ", and your questions" if draft.job.eval and (draft.job.task or draft.job.eval_data) else ""
            download = draft.model.folder is None and not draft.model.config_only
            figures["Time to make"].set(rough_time(seconds), "and the download" if download else where)

    def _show_notice(self, draft: Draft, is_planned: bool) -> None:
        pressing = [each for each in draft.findings if each.severity != "info"] if is_planned else []
        self._repair.setVisible(draft.quantized)
        self._review.setVisible(bool(pressing))
        if draft.model_problem:
            title = "Already quantized" if draft.quantized else "This model cannot be used"
            self.notice.say("info" if draft.quantized else "error", title, draft.model_problem)
        elif pressing:
            more = f", and {len(pressing) - 1} more" if len(pressing) > 1 else ""
            title = "It cannot start yet" if pressing[0].severity == "error" else "Before you start"
            self.notice.say(pressing[0].severity, title + more, pressing[0].message)
        elif is_planned and draft.own_run:
            self.notice.say("info", OWN_RUN[draft.own_run.state])
        elif draft.model and draft.model.config_only:
            self.notice.say("info", "It can be planned, but not made", NO_WEIGHTS)
        elif draft.quantized:
            self.notice.say("info", "Already quantized", DECODED)
        elif is_planned and draft.fetched_text:
            self.notice.say("info", "The run downloads text to calibrate so large a model", f"{draft.fetched_text}.")
        else:
            self.notice.hide()


def describe_speed(rate: TokenRate) -> str:
    if rate.measured:
        return f"{rate.alone:,.1f}, measured"
    rounded = roughly(rate.alone)
    return f"About {rounded:,.0f}" if rounded >= 10 else f"About {rounded:g}"


def rough_time(seconds: float) -> str:
    """With no more digits than an estimate deserves."""
    minutes = seconds / 60
    if minutes < 50:
        return f"About {plural(max(1, round(minutes)) if minutes < 12 else 5 * round(minutes / 5), 'minute')}"
    return (
        f"About {plural(round(minutes / 60), 'hour')}" if minutes < 48 * 60 else f"About {round(minutes / 1440)} days"
    )
