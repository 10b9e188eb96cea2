"""Under the grid: the chosen cell's verdict, the layers at fault, each fix with its cost, and every layer's kernel."""

from functools import partial

from PySide6.QtCore import Signal
from PySide6.QtWidgets import QLabel, QPushButton, QWidget

from bitlathe.app.window.state.session import Session
from bitlathe.app.window.state.wording import in_window_words
from bitlathe.app.window.widgets.basics import (
    button,
    column,
    label,
    one_line,
    panel,
    paragraph,
    replace_items,
    row,
    scrolling,
    tooltip,
)
from bitlathe.app.window.widgets.grid import describe_cell
from bitlathe.app.window.widgets.notices import with_icon
from bitlathe.app.window.widgets.readouts import Table
from bitlathe.app.window.widgets.remedy_list import RemedyList
from bitlathe.core.planning.fixes import Fix
from bitlathe.core.planning.grid import Cell
from bitlathe.core.planning.plan import Plan
from bitlathe.core.planning.remedies import advises_options
from bitlathe.core.planning.verdicts import Verdict
from bitlathe.core.report.kernels import KERNEL_HEADINGS, kernel_rows, layer_name

TONES = {"fast": "good", "slow": "warning", "fails": "error"}
NONSENSE = "These settings do not go together"


class Explanation(QWidget):
    chosen = Signal(object)  # the settings of a fix

    def __init__(self, session: Session) -> None:
        super().__init__()
        self._session = session
        self._shown: tuple[Cell, tuple[Verdict, ...], list[Fix] | None] | None = None
        self.remedies = RemedyList(session)
        self.verdict = one_line("", "figure")
        self.fit = paragraph("", "muted")
        self.reasons = scrolling(QWidget())
        self.fixes = scrolling(QWidget())
        self.layers = Table("Layers and their kernels", KERNEL_HEADINGS)
        self.layers.setMinimumHeight(50)
        self._why = panel(row((self.reasons, 4), (self.fixes, 5), spacing=20))
        layout = column(self.verdict, self.fit, self.remedies, (self._why, 200), (self.layers, 300), spacing=8)
        layout.addStretch(1)
        self.setLayout(layout)

    def refuse(self, problem: str) -> None:
        self.verdict.setText(NONSENSE)
        self.fit.setText(in_window_words(problem))
        self.fit.show()
        self.remedies.refresh()
        self._why.hide()
        self.layers.hide()

    def set(self, cell: Cell, plan: Plan, roomy: bool, with_layers: bool) -> None:
        """Without room for both, the troubles take the place of the layers."""
        loads = {True: "loads", None: "is not known to load", False: "cannot load"}[plan.verdict]
        in_short = f"{plan.engine.title} {loads} this export"
        if plan.loads and plan.fit.fits is False:  # which a size budget can make true of a cell that fits
            in_short = "This export does not fit on these GPUs"
        as_in_grid = plan.recipe.divisible and plan.verdict == cell.verdict
        self.verdict.setText(describe_cell(cell) if as_in_grid else in_short)
        self.fit.setText(f"{'' if plan.fit.memory_bytes is None else 'An estimate. '}{plan.fit}")
        self.fit.setVisible(plan.loads)
        self._why.setVisible(bool(cell.troubles))
        self.layers.setVisible(with_layers and plan.loads and (roomy or not cell.troubles))
        passing = self._session.remedies.passing(self._session.draft, cell.fixes)
        self.remedies.refresh(wanted=passing == [])
        if self._shown == (cell, plan.verdicts, passing):
            return
        self._shown = cell, plan.verdicts, passing
        heading = "Without a fix" if cell.status == "fixed" else "Why"
        replace_items(self.reasons, label(heading, "caption"), *map(_reason, cell.troubles))
        fixes = (self._fix(fix, passing) for fix in cell.fixes)
        replace_items(self.fixes, label("Fixes and their costs", "caption"), *fixes, spacing=7)
        self.fixes.setVisible(bool(cell.fixes))
        self.layers.set_rows(kernel_rows(plan.verdicts))

    def _fix(self, fix: Fix, passing: list[Fix] | None) -> QWidget:
        """`passing` is None while the fixes are being tried."""
        cost = fix.cost + (", on a slower kernel" if fix.speed == "slow" and fix.kind != "slower-kernel" else "")
        use: QLabel | QPushButton
        if fix.applied:
            use = label("In use", "badge")
        elif passing is not None and fix not in passing:
            use = label("Not enough", "caption")
            use.setToolTip(tooltip("With this alone, the export would still be refused."))
        else:
            use = button("Use this", partial(self.chosen.emit, fix.settings), "link")
            use.setEnabled(passing is not None)
        use.setAccessibleName(f"{use.text()}: {fix.title}")
        what = paragraph(fix.title[:1].upper() + fix.title[1:], "" if fix.applied else "muted")
        return panel(column(row((one_line(cost, "heading"), 1), use), what, spacing=0))


def _reason(verdict: Verdict) -> QWidget:
    advice = "" if advises_options(verdict.finding()) else verdict.advice  # what has been tried is beside it
    words = paragraph(in_window_words(f"{verdict.reason} {advice}".strip()))
    heading = one_line(layer_name(verdict), "heading")
    return with_icon(TONES[verdict.speed], panel(column(heading, words, spacing=1)))
