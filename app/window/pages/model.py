"""Model: what the config and the headers say, before any weight is read."""

import json

from PySide6.QtGui import QResizeEvent
from PySide6.QtWidgets import QComboBox

from bitlathe.app.jobs.messages import Inspected
from bitlathe.app.window.pages.page import ROOMY_HEIGHT, SetupPage
from bitlathe.app.window.state.draft import DECODED, NO_WEIGHTS
from bitlathe.app.window.state.session import Session
from bitlathe.app.window.widgets.basics import STRETCH, button, card, column, label, panel, row
from bitlathe.app.window.widgets.form import Form
from bitlathe.app.window.widgets.notices import Banner, Busy, Placeholder
from bitlathe.app.window.widgets.picker import ModelPicker
from bitlathe.app.window.widgets.readouts import FigureBox, Table, text_view
from bitlathe.core.architecture.description import EXPERT, Block
from bitlathe.core.architecture.heads import KINDS
from bitlathe.core.architecture.model import Architecture
from bitlathe.core.planning.verdicts import possible_tp_sizes
from bitlathe.core.report.wording import large_count, plural
from bitlathe.core.settings import on_page
from bitlathe.core.system.disk import describe_bytes

FIGURES = ("Family", "Parameters", "Blocks", "Attention heads", "Weights")
LONGEST_CONFIG = 20_000  # characters that are shown
SPLITS = {"rows": "by outputs", "columns": "by inputs", "none": "copied to each GPU"}


class ModelPage(SetupPage):
    def __init__(self, session: Session) -> None:
        super().__init__(session, "Model", "Read from its config and file headers alone. The model is never changed.")
        self.picker = ModelPicker("Model", "Open", session.choose_model)
        self.forms = {name: Form(name) for name in on_page("model") if name != "model"}
        for form in self.forms.values():
            form.edited.connect(self._edit)
        self.download = button("Download now", session.download)
        self.to_repair = self.link("Open in Repair", "repair", "primary")
        self.banner = Banner(self.download, self.to_repair)
        self.figures = {name: FigureBox(name) for name in FIGURES}
        self.kinds = QComboBox()
        self.kinds.setAccessibleName("Kind of block")
        self.kinds.setSizeAdjustPolicy(QComboBox.SizeAdjustPolicy.AdjustToContents)
        self.kinds.activated.connect(self._show_block)
        headings = ("Layer", "Inputs", "Outputs", "Count", "Parameters", "TP splits it")
        self.layers = Table("The layers of one block", headings, numbers=(1, 2, 3, 4))
        heading = row(label("Layers of one block", "heading"), STRETCH, self.kinds)
        layers = card(heading, (self.layers, 1))
        figures = card(row(*((figure, 1) for figure in self.figures.values())))
        self.config = text_view("config.json", fixed=True)
        self._config = card((self.config, 1), title="config.json")
        self._facts = panel(column(figures, (row((layers, 3), (self._config, 2), spacing=12), 1), spacing=12))
        self._nothing = Placeholder("cube", "No model yet", "Give a folder or a Hub id above, or drop a folder here.")
        self._shown: Inspected | None = None
        busy = Busy(session.inspection, "Reading the model…")
        forms = row(*((form, 1) for form in self.forms.values()))
        self.lay_out(column(self.picker, forms, busy, self.banner, (self._facts, 1), (self._nothing, 1), spacing=12))
        self.next = self.link("Next: Target", "target", "primary")
        self.add_buttons(self.next)

    def refresh(self) -> None:
        draft = self.session.draft
        self.picker.show_model(draft.job.model, draft.host)
        for form in self.forms.values():
            form.show_values(draft.job)
        self._facts.setVisible(draft.architecture is not None)
        self._nothing.setVisible(draft.architecture is None)
        self.next.setEnabled(draft.architecture is not None and draft.is_source)
        self._explain()
        if draft.architecture and draft.model and draft.model is not self._shown:
            self._shown = draft.model
            self._describe(draft.architecture, draft.model)

    def resizeEvent(self, event: QResizeEvent) -> None:
        self._config.setVisible(self.height() >= ROOMY_HEIGHT)

    def _edit(self, name: str, value: object) -> None:
        # A field also reports merely losing the focus.
        if value != getattr(self.session.draft.job, name):
            self.session.change_source(**{name: value})

    def _explain(self) -> None:
        draft, busy = self.session.draft, self.session.inspection.busy
        model = draft.model
        absent = model is not None and model.folder is None and not model.problem and not draft.model_problem
        config_only = model is not None and model.config_only
        notes = [each for each in model.findings if each.setting == "adapter"] if model else []
        self.download.setVisible(absent and not config_only)
        self.to_repair.setVisible(draft.quantized)
        if draft.quantized:
            self.banner.say("info", "Already quantized", draft.model_problem or DECODED)
        elif draft.model_problem:
            self.banner.say("error", "This model cannot be used", draft.model_problem)
        elif model and model.problem:
            self.banner.say("warning", "It can be planned, but not quantized yet", model.problem)
        elif draft.model_failure:
            self.banner.say("error", "The download failed", draft.model_failure)
        elif config_only:
            self.banner.say("info", "Ready to plan", NO_WEIGHTS)
        elif absent and not busy:
            title = f"The weights are not on {draft.host or 'this machine'}"
            self.banner.say("info", title, "Plan without them: the run downloads them.")
        elif notes:
            self.banner.say(notes[0].severity, "LoRA adapter", str(notes[0]))
        else:
            self.banner.hide()

    def _describe(self, architecture: Architecture, model: Inspected) -> None:
        figures, blocks, config = self.figures, architecture.blocks, architecture.config
        experts = next((block.experts for block in blocks if block.experts), None)
        tp_sizes = ", ".join(str(tp) for tp in possible_tp_sizes(architecture) if tp <= 16)
        kind = f"model_type {architecture.model_type}" if architecture.task == "generate" else KINDS[architecture.task]
        figures["Family"].set(architecture.family.title, kind + ", takes pictures" * architecture.takes_pictures)
        figures["Parameters"].set(large_count(architecture.parameters), f"in {architecture.dtype}")
        mixture = f"{experts.count} experts, {experts.per_token} a token" if experts else "dense"
        figures["Blocks"].set(str(len(blocks)), mixture)
        figures["Attention heads"].set(str(config.size("num_attention_heads")), f"allow TP {tp_sizes}")
        if model.folder:
            figures["Weights"].set(describe_bytes(model.weight_bytes), f"in {plural(model.weight_files, 'file')}")
        else:
            figures["Weights"].set(note=f"not on {self.session.draft.host or 'this machine'}")
        self.config.setPlainText(json.dumps(model.document, indent=2)[:LONGEST_CONFIG])
        places: dict[int, list[int]] = {}
        for index, block in enumerate(blocks):
            places.setdefault(id(block), []).append(index)
        self.kinds.clear()
        for indices in sorted(places.values(), key=len, reverse=True):
            kind = "With experts" if blocks[indices[0]].experts else "Dense"
            self.kinds.addItem(f"{kind}: {plural(len(indices), 'block')}, from block {indices[0]}", indices[0])
        self.kinds.setVisible(len(places) > 1)
        self._show_block()

    def _show_block(self) -> None:
        if architecture := self.session.draft.architecture:
            self.layers.set_rows(_rows(architecture.blocks[self.kinds.currentData()]))


def _rows(block: Block) -> list[tuple[str, ...]]:
    return [
        (
            linear.name.replace(EXPERT, "*"),
            str(linear.columns),
            str(linear.rows),
            str(linear.count),
            large_count(linear.parameters),
            SPLITS[linear.split],
        )
        for linear in block.linears
    ]
