"""Target: where the export must load, and the grid that says whether it will."""

from functools import partial

from PySide6.QtCore import QSize
from PySide6.QtGui import QResizeEvent
from PySide6.QtWidgets import QBoxLayout, QLayout

from bitlathe.app.window.pages.page import SetupPage
from bitlathe.app.window.state.alternatives import Alternatives
from bitlathe.app.window.state.presets import Preset, for_format, presets
from bitlathe.app.window.state.session import Session
from bitlathe.app.window.state.wording import in_window_words
from bitlathe.app.window.widgets.advice import AdviceList
from bitlathe.app.window.widgets.basics import STRETCH, button, card, column, label, panel, row, rule
from bitlathe.app.window.widgets.explanation import NONSENSE, Explanation
from bitlathe.app.window.widgets.fit import FitGauge, GpuList
from bitlathe.app.window.widgets.form import Form
from bitlathe.app.window.widgets.grid import Grid
from bitlathe.app.window.widgets.notices import Placeholder
from bitlathe.app.window.widgets.remedy_list import RemedyList
from bitlathe.app.window.widgets.size_slider import SizeSlider
from bitlathe.core.engines.registry import engine_for
from bitlathe.core.formats.registry import FORMATS
from bitlathe.core.planning.grid import Cell
from bitlathe.core.report.settings import value_label
from bitlathe.core.settings import on_page

# These settings stand above the grid, in a row each.
CARDS, PARTS = ("gpu_memory", "pp"), ("attention_format", "head_bits", "kv_cache")
ROOMY = QSize(1480, 820)  # from this size on, the grid and what fits are both in view
Direction = QBoxLayout.Direction
GPU_LIST = "This export on other GPUs"


class TargetPage(SetupPage):
    def __init__(self, session: Session) -> None:
        super().__init__(session, "Target", "Say where it will be served. The grid shows what loads there, and why.")
        self.alternatives = Alternatives(session, self)
        self._roomy = self._stacked = False
        self.presets = [(each, button(each.name, partial(self._aim, each), "chip", each.about)) for each in presets()]
        self.views = {name: button(name, partial(self._show_view, name), "chip") for name in ("Grid", "What fits")}
        for chip in (*(chip for _, chip in self.presets), *self.views.values()):
            chip.setCheckable(True)
        for chip in self.views.values():
            self.header.insertWidget(self.header.indexOf(self.all_settings), chip)
        self.views["Grid"].setChecked(True)
        goals = row(label("Goal", "muted"), *(chip for _, chip in self.presets), STRETCH, spacing=8)
        body = row(self._settings(), (self._answers(), 1), spacing=12)
        self.lay_out(column(goals, (body, 1), spacing=12), self.no_model())
        self.next = button("Next", self._go_on, "primary")
        self.add_buttons(self.link("Back", "model"), self.next)
        self.watch(self.alternatives.ready, session.remedies.ready)

    def _settings(self) -> QLayout:
        self.server = Form(*(name for name in on_page("server") if name not in CARDS))
        self.export = Form(*(name for name in on_page("export") if name not in (*PARTS, "size")))
        self.beside = {name: Form(name, compact=True) for name in (*CARDS, *PARTS)}
        for form in (self.server, self.export, *self.beside.values()):
            form.edited.connect(self.edit)
        self.gpus_beside = self._gpu_list()
        self._gpus_beside = card((self.gpus_beside, 1), title=GPU_LIST, width=340, spacing=4)
        forms = card(self.server, rule(), label("Export", "heading"), self.export, STRETCH, title="Server", width=340)
        return column(forms, (self._gpus_beside, 1), spacing=12)

    def _answers(self) -> QLayout:
        self.sizer = SizeSlider()
        self.gauge = FitGauge()
        self.grid = Grid()
        self.explanation, self.advice, self.gpus = Explanation(self.session), AdviceList(), self._gpu_list()
        self.sizer.form.edited.connect(self.edit)
        self.grid.chosen.connect(self._choose)
        for signal in (self.sizer.edited, self.explanation.chosen):
            signal.connect(lambda settings: self.session.change(**settings))
        self.advice.chosen.connect(lambda settings: self.session.change(**settings, measurements=None))
        self._grid, self._explanation = card((self.grid, 1)), card((self.explanation, 1))
        self._advice, self._gpus = card((self.advice, 1)), card((self.gpus, 1), title=GPU_LIST, spacing=4)
        self._below = below = row((self._explanation, 4), (self._advice, 6), (self._gpus, 5), spacing=12)
        self._answer = panel(column(self._grid, (below, 1), spacing=12))
        self.remedies = RemedyList(self.session)
        self.remedies.setMinimumWidth(420)
        self._nonsense = Placeholder("warning", NONSENSE, "", self.remedies)
        self._cards = panel(row(*((self.beside[name], 1) for name in CARDS), spacing=16))
        self._parts = panel(row(*((self.beside[name], 1) for name in PARTS), spacing=16))
        room = card(self._cards, self._parts, self.sizer, self.gauge, spacing=6)
        return column(room, (self._answer, 1), (self._nonsense, 1), spacing=12)

    def _gpu_list(self) -> GpuList:
        made = GpuList()
        made.chosen.connect(lambda name: self.session.change(gpu=name, gpu_memory=None))
        return made

    def refresh(self) -> None:
        draft = self.session.draft
        self.next.setText("Next: Calibration" if draft.recipe.calibrated else "Next: Review")
        self.next.setEnabled(self.has_model())
        self._show_settings()
        self.sizer.set(draft.job, draft.plan, draft.sizes)
        self.gauge.set(draft.plan)
        self._arrange()
        if self.next.isEnabled():
            self._show_grid()
            self._show_what_fits()

    def resizeEvent(self, event: QResizeEvent) -> None:
        roomy = self.width() >= ROOMY.width() and self.height() >= ROOMY.height()
        if roomy != self._roomy:
            self._roomy = roomy
            self._refresh_in_view()

    def _arrange(self) -> None:
        """Nothing above the grid comes or goes with the choice of a cell, so that it stays under the mouse."""
        draft, roomy = self.session.draft, self._roomy
        has_views = draft.recipe.divisible and not roomy  # with no grid there is room for what fits
        asked = self.views["What fits"].isChecked() and has_views and draft.plan is not None
        named = draft.plan is not None and draft.plan.fit.memory_bytes is not None
        for chip in self.views.values():
            chip.setVisible(has_views)
        self.grid.set_roomy(roomy)
        self._grid.setVisible(draft.recipe.divisible and not asked)
        self._explanation.setVisible(not asked)
        self._advice.setVisible(named and (asked or roomy or not draft.recipe.divisible))
        self._gpus.setVisible(not named and (asked or not (roomy or draft.recipe.divisible)))
        self._gpus_beside.setVisible(roomy)
        # With no grid, what fits takes its place, and needs the whole width.
        self._stacked = not (roomy or draft.recipe.divisible)
        self._below.setDirection(Direction.TopToBottom if self._stacked else Direction.LeftToRight)
        is_brief = self._stacked and draft.plan is not None and draft.plan.loads
        self._below.setStretchFactor(self._explanation, 0 if is_brief else 4)

    def _show_grid(self) -> None:
        """The grid before stays in view while a new one is worked out."""
        draft, grid = self.session.draft, self.alternatives.grid()
        plan, job = draft.plan, draft.job
        self._answer.setVisible(bool(plan or grid))
        self._nonsense.setVisible(not (plan or grid))
        self._nonsense.body.setText(in_window_words(str(draft.target_problem or "")))
        self.remedies.refresh(wanted=not (plan or grid))
        if grid and plan:
            key = (plan.scheme.group_size, job.tp)
            self.grid.set(grid, key)
            self.explanation.set(grid.cells[key], plan, self._roomy, with_layers=not self._stacked)
        elif grid:  # such as a size that this cell cannot meet, and another can
            self.grid.set(grid, (grid.group_sizes[0] if job.group_size == "auto" else job.group_size, job.tp))
            self.explanation.refuse(str(draft.target_problem or ""))

    def _show_what_fits(self) -> None:
        draft = self.session.draft
        if draft.plan and self.advice.isVisibleTo(self) and (advice := self.alternatives.advice()):
            self.advice.set(advice, draft.plan)
        for gpus in (self.gpus, self.gpus_beside):
            gpus.setEnabled(draft.plan is not None)
            if gpus.isVisibleTo(self) and (fits := self.alternatives.gpus()):
                gpus.set(fits, draft.job.gpu)

    def _show_view(self, view: str) -> None:
        for name, chip in self.views.items():
            chip.setChecked(name == view)
        self.refresh()

    def _aim(self, preset: Preset) -> None:
        self.session.change(**preset.changes(self.session.draft.job))

    def edit(self, name: str, value: object) -> None:
        job = self.session.draft.job
        if name == "format":
            self.session.change(**for_format(job, str(value)))
        elif name == "size" and value and any(FORMATS[job.format].bit_refusals(job.bits, str(value))):
            self.session.change(size=value, bits=None)
        elif name in ("size", "quant") and value and (job.size or job.quant):  # each decides the other
            self.session.change(**{"size": None, "quant": None, name: value})
        else:
            super().edit(name, value)

    def _show_settings(self) -> None:
        job, plan = self.session.draft.job, self.session.draft.plan
        for preset, chip in self.presets:
            chip.setChecked(preset.matches(job))
        form = FORMATS[job.format]
        bits = form.listed_bits
        chosen_size = plan.scheme.group_size if plan and job.group_size == "auto" else None
        self.server.set_automatic("engine", engine_for(form.name).title)
        self.export.set_automatic("method", value_label("method", form.methods[0]))
        self.export.set_automatic("group_size", str(chosen_size or "cheapest"))
        self.export.set_choices("bits", [None, *map(float, bits)], f"{form.default_bits:g}")
        self.export.set_shown("bits", len(bits) > 1 or bool(bits and job.bits is not None))
        self.beside["head_bits"].set_choices("head_bits", [None, *form.head_choices], str(form.head_bits))
        self.beside["attention_format"].set_automatic("attention_format", "the same")
        self.beside["kv_cache"].set_automatic("kv_cache", "16 bit")
        parts = {
            "attention_format": form.container.mixes_formats or job.attention_format is not None,
            "head_bits": len(form.head_choices) > 1 or job.head_bits is not None,
            "kv_cache": form.container.holds_cache_scales or job.kv_cache != "auto",
        }
        for name, shown in parts.items():
            self.beside[name].set_shown(name, shown)
        self.export.set_automatic("quant", "by the size" if job.size else form.default_quant or "")
        self.export.set_shown("quant", bool(form.default_quant or job.quant))
        self.server.set_shown("tp", not engine_for(form.name).without_tp or job.tp > 1)
        self.export.set_shown("zero_points", form.zero_points or job.zero_points)
        self.export.set_shown("activations", form.static_scales or job.activations != "dynamic")
        self.export.set_shown("method", len(form.methods) > 1 or job.method is not None)
        self.export.set_shown("group_size", form.grouped or job.group_size != "auto")
        for each in (self.server, self.export, *self.beside.values()):
            each.show_values(job)
        for line, names in ((self._cards, CARDS), (self._parts, PARTS)):
            line.setVisible(not all(self.beside[name].isHidden() for name in names))

    def _choose(self, cell: Cell) -> None:
        grouped = self.session.draft.recipe.format.grouped
        self.session.change(group_size=(grouped and cell.group_size) or "auto", tp=cell.tp)

    def _go_on(self) -> None:
        self.session.go("calibration" if self.session.draft.recipe.calibrated else "review")
