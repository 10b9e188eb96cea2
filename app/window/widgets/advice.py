"""What fits on the target's cards, by closeness or by speed. One click takes a choice."""

from functools import partial

from PySide6.QtCore import Qt, Signal
from PySide6.QtWidgets import QHeaderView, QWidget

from bitlathe.app.window.state.wording import in_window_words
from bitlathe.app.window.widgets.basics import button, column, label, one_line, paragraph, row
from bitlathe.app.window.widgets.readouts import Table
from bitlathe.core.planning.advice import Advice
from bitlathe.core.planning.option_search import Option
from bitlathe.core.planning.plan import Plan
from bitlathe.core.report.advice import OPTION_HEADINGS, OPTION_KEY, ORDERS, describe_advice, option_figures, orders

USE = len(OPTION_HEADINGS) + 1  # the column of buttons


class AdviceList(QWidget):
    chosen = Signal(object)  # settings

    def __init__(self) -> None:
        super().__init__()
        self._shown: tuple[Advice, Plan] | None = None
        self.heading = one_line("What fits", "heading")
        self.key = paragraph(in_window_words(OPTION_KEY), "muted")
        self.orders = {name: button(name, partial(self._order_by, name), "chip") for name in ORDERS}
        for chip in self.orders.values():
            chip.setCheckable(True)
        self.rows = Table("What fits", ("Export", *OPTION_HEADINGS, ""), numbers=range(1, len(OPTION_HEADINGS) + 1))
        self.rows.setSelectionMode(Table.SelectionMode.NoSelection)
        self.rows.setFocusPolicy(Qt.FocusPolicy.NoFocus)  # Tab goes from button to button
        # Widgets count as no contents.
        self.rows.header().setSectionResizeMode(USE, QHeaderView.ResizeMode.Fixed)
        self.rows.setColumnWidth(USE, self.fontMetrics().horizontalAdvance("Use this") + 36)
        self.rows.setTextElideMode(Qt.TextElideMode.ElideRight)
        top = row((self.heading, 1), *self.orders.values(), spacing=6)
        self.setLayout(column(top, (self.rows, 1), self.key, spacing=6))
        self._order_by("Closest")

    def set(self, advice: Advice, plan: Plan) -> None:
        self.heading.setText(describe_advice(advice, plan.target))
        if self._shown is None or self._shown[0] is not advice:
            self._shown = advice, plan
            self._fill()

    def _order_by(self, order: str) -> None:
        for name, chip in self.orders.items():
            chip.setChecked(name == order)
        self._fill()

    def _fill(self) -> None:
        if self._shown is None:
            return
        advice, plan = self._shown
        order = next(name for name, chip in self.orders.items() if chip.isChecked())
        options = (*orders(advice)[order], *advice.others)
        items = self.rows.set_rows((option.title, *option_figures(option)) for option in options)
        for item, option in zip(items, options, strict=True):
            self.rows.setItemWidget(item, USE, self._use(option, plan))

    def _use(self, option: Option, plan: Plan) -> QWidget:
        settings = dict(plan.target) | {"group_size": plan.scheme.group_size or "auto", "quant": plan.quant}
        in_use = all(value in (settings[name], getattr(plan.target, name)) for name, value in option.settings.items())
        choose = partial(self.chosen.emit, option.settings)
        use = label("In use", "badge") if in_use else button("Use this", choose, "link")
        use.setAccessibleName(f"{use.text()}: {option.title}")
        return use
