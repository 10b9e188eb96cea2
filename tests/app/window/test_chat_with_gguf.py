"""Result's chat, with a downloaded GGUF in the original's place."""

from exports import quantized

from bitlathe.core.project.output import LOG_NAME


def test_a_chosen_gguf_answers_beside_the_export(desk, shared_model, tmp_path, monkeypatch):
    export, other = quantized(shared_model("llama"), tmp_path / "export"), tmp_path / "theirs.gguf"
    desk.open()
    record = desk.runner.adopt(export / LOG_NAME)
    desk.session.show_run(record.id, "result")
    desk.until(lambda: not desk.runner.is_loading(record.id))
    chat, asked = desk.page.prompt, []
    monkeypatch.setattr("bitlathe.app.window.widgets.dialogs.choose_file", lambda *_: other)
    monkeypatch.setattr(chat.task, "start", lambda request, _host: asked.append(request.models))
    for _ in range(2):
        chat.other.click()
        chat.prompt.setPlainText("Hello")
        chat.ask.click()
    assert asked == [(str(export), str(other)), (str(export),)]  # its log does not name the original
