"""Editors for settings, made from their types in Job, so that a new choice appears here by itself."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from PySide6.QtCore import QSignalBlocker, Qt, Signal
from PySide6.QtWidgets import QCheckBox, QComboBox, QFormLayout, QLabel, QLineEdit, QSizePolicy, QSpinBox, QWidget

from bitlathe.app.window.widgets.basics import label, no_mnemonic, tooltip
from bitlathe.core.engines.gpus import GPU_NAMES
from bitlathe.core.planning.recipe import NAMED
from bitlathe.core.report.settings import setting_label, setting_tip, value_label
from bitlathe.core.settings import SETTINGS, Job, Settings, kinds, listed_values

LABEL_CHARACTERS = 15  # so that the fields of neighbouring forms line up
LARGEST = 2**31 - 1  # that a spin box holds
SUGGESTIONS: dict[str, Sequence[Any]] = {
    "gpu": GPU_NAMES,
    "bits": (None,),
    "column": (None,),
    "device": ("auto",),
}
# Few runs need these, so the wizard folds them away while they have their defaults.
RARE = {
    *("engine", "gpu_memory", "pp", "expert_parallel", "attention_format", "zero_points", "head_bits", "activations"),
    *("kv_cache", "skip", "fix", "seed", "encoding", "shuffle", "chat_template", "skip_bad_rows"),
    *("trust_tokenizer_code", "revision", "workers", "threads", "measurements", "eval", "overwrite", "restart"),
    *("eval_rows", "pictures", "fetch_pictures", "compare_mixes", "tune"),
}


@dataclass(frozen=True)
class Editor:
    widget: QWidget
    read: Callable[[], Any]
    write: Callable[[Any], None]
    edited: Any  # a signal


class NumberField(QSpinBox):
    automatic: int | None = None  # what its lowest value stands for, and so where a step from there begins

    def stepBy(self, steps: int) -> None:
        if self.automatic and self.value() == self.minimum():
            self.setValue(self.automatic + steps)
        else:
            super().stepBy(steps)


class Form(QWidget):
    edited = Signal(str, object)

    def __init__(self, *names: str, compact: bool = False) -> None:
        """`compact`: it stands beside other forms, not above them, so its labels need not line up."""
        super().__init__()
        self._label_characters = 0 if compact else LABEL_CHARACTERS
        self.editors = {name: _editor(name) for name in names}
        self._idle: set[str] = set()  # these mean nothing beside the other settings
        self._folded: set[str] = set()
        self._rows = QFormLayout(self)
        self._rows.setContentsMargins(0, 0, 0, 0)
        self._rows.setHorizontalSpacing(12)
        self._rows.setVerticalSpacing(7)
        self._rows.setFieldGrowthPolicy(QFormLayout.FieldGrowthPolicy.AllNonFixedFieldsGrow)
        self._rows.setLabelAlignment(Qt.AlignmentFlag.AlignLeft | Qt.AlignmentFlag.AlignVCenter)
        if compact:  # its neighbours may be taller
            self._rows.setFormAlignment(self._rows.labelAlignment())
        for name, editor in self.editors.items():
            self._add(name, editor)

    def _add(self, name: str, editor: Editor) -> None:
        widget = editor.widget
        caption = self._caption(setting_label(name))
        widget.setAccessibleName(setting_label(name))
        widget.setAccessibleDescription(setting_tip(name))
        widget.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Fixed)
        for part in (widget, caption):
            part.setToolTip(tooltip(setting_tip(name)))
        if isinstance(widget, QCheckBox):
            self._rows.addRow(widget)
        else:
            self._rows.addRow(caption, widget)
        editor.edited.connect(lambda *_: self.edited.emit(name, editor.read()))

    def _caption(self, text: str) -> QLabel:
        caption = label(text, "muted")
        aligned = self._label_characters * caption.fontMetrics().averageCharWidth()
        caption.setMinimumSize(max(caption.sizeHint().width(), aligned), 28)
        return caption

    def add_first(self, caption: str, widget: QWidget) -> None:
        """A field that is no setting."""
        self._rows.insertRow(0, self._caption(caption), widget)

    def show_values(self, settings: Settings) -> None:
        """An editor that already agrees is left alone, as the user may be typing in it."""
        for name, editor in self.editors.items():
            value = getattr(settings, name)
            if editor.read() != value:
                with QSignalBlocker(editor.widget):
                    editor.write(value)
            if name in self._folded and value != Job.model_fields[name].default:
                self.reveal(name)

    def set_choices(self, name: str, values: Sequence[Any], automatic: str = "") -> None:
        """Call before `show_values`. `automatic` says what leaving it to bitlathe comes to."""
        box = self.editors[name].widget
        assert isinstance(box, QComboBox)
        _fill(box, name, values)
        if automatic:
            box.setItemText(0, f"Auto: {automatic}")

    def set_automatic(self, name: str, automatic: str) -> None:
        self.set_choices(name, _choices(name), automatic)

    def set_automatic_number(self, name: str, number: int) -> None:
        spin = self.editors[name].widget
        assert isinstance(spin, NumberField)
        spin.automatic = number
        spin.setSpecialValueText(f"Auto: {number:,}")

    def set_shown(self, name: str, shown: bool) -> None:
        self._idle = self._idle - {name} if shown else self._idle | {name}
        self._show_rows()

    def fold(self, folded: bool) -> None:
        """Call before `show_values`, which brings back any rare setting that is in use."""
        self._folded = RARE & self.editors.keys() if folded else set()
        self._show_rows()

    def reveal(self, name: str) -> QWidget:
        self._folded.discard(name)
        self._show_rows()
        return self.editors[name].widget

    def _show_rows(self) -> None:
        hidden = self._idle | self._folded
        for name, editor in self.editors.items():
            if self._rows.isRowVisible(editor.widget) == (name in hidden):
                self._rows.setRowVisible(editor.widget, name not in hidden)
        self.setHidden(len(hidden) == self._rows.rowCount())


def _editor(name: str) -> Editor:
    field = Job.model_fields[name]
    kind: Any = field.annotation
    if choices := SUGGESTIONS.get(name) or _choices(name):
        return _choice_editor(name, choices)
    if kind is bool:
        tick = QCheckBox(no_mnemonic(setting_label(name)))
        return Editor(tick, tick.isChecked, tick.setChecked, tick.toggled)
    if int in (kind, *get_args(kind)):
        least, most = 0, LARGEST
        for constraint in field.metadata:
            least = getattr(constraint, "ge", least)
            most = getattr(constraint, "le", most)
        return _number_editor(least, most, optional=kind is not int)
    line = QLineEdit()
    if kind is Path:
        return Editor(
            line,
            lambda: Path(line.text().strip()),
            lambda path: line.setText(str(path)),
            line.editingFinished,
        )
    if kind in (Path | None, str | None):
        convert = get_args(kind)[0]
        line.setPlaceholderText(SETTINGS[name].hint or value_label(name, None))
        return Editor(
            line,
            lambda: convert(line.text().strip()) if line.text().strip() else None,
            lambda value: line.setText(str(value or "")),
            line.editingFinished,
        )
    if kind is str:
        return Editor(line, lambda: line.text().strip(), line.setText, line.editingFinished)
    line.setPlaceholderText(SETTINGS[name].hint or "Nothing")
    return _list_editor(line, ";" if SETTINGS[name].hub else ",")


def _list_editor(line: QLineEdit, separator: str) -> Editor:
    """An entry that was not typed, such as a chosen file, may hold the separator and stays whole."""
    written: list[str] = []

    def read() -> tuple[str, ...]:
        longest_first = sorted(written, key=len, reverse=True)
        whole = "".join(f"{re.escape(each)}(?= *(?:{separator}|$))|" for each in longest_first)
        entries = re.findall(rf"\s*({whole}[^{separator}]+)", line.text())
        return tuple(each if each in written else each.strip() for each in entries if each.strip())

    def write(entries: tuple[str, ...]) -> None:
        written[:] = entries
        line.setText(f"{separator} ".join(entries))

    return Editor(line, read, write, line.editingFinished)


def _choices(name: str) -> tuple[Any, ...]:
    values = tuple(NAMED.get(name) or listed_values(name))
    return (None, *values) if values and type(None) in kinds(name) else values


def _choice_editor(name: str, choices: Sequence[Any]) -> Editor:
    box = QComboBox()
    box.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon)
    box.setMaxVisibleItems(16)
    _fill(box, name, choices)

    def write(value: Any) -> None:
        if value not in _values(box):  # a project file may hold one that is not on offer
            box.addItem(value_label(name, value), value)
        box.setCurrentIndex(_values(box).index(value))

    return Editor(box, box.currentData, write, box.currentIndexChanged)


def _values(box: QComboBox) -> list[Any]:
    return [box.itemData(index) for index in range(box.count())]


def _fill(box: QComboBox, name: str, values: Sequence[Any]) -> None:
    if _values(box) != list(values):
        with QSignalBlocker(box):
            box.clear()
            for value in values:
                box.addItem(value_label(name, value), value)


def _number_editor(least: int, most: int, optional: bool) -> Editor:
    spin = NumberField()
    spin.setRange(least - 1 if optional else least, most)
    if optional:
        spin.setSpecialValueText(value_label("", None))
    return Editor(
        spin,
        lambda: spin.value() if spin.value() >= least else None,
        lambda value: spin.setValue(least - 1 if value is None else min(value, most)),
        spin.valueChanged,
    )
