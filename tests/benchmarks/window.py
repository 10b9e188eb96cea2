"""How quickly the window opens, how long a huge run and each action stall it, and how quickly Stop answers.

    python tests/benchmarks/window.py [MODEL]

MODEL is the one to start and stop; by default a small random one. With no display, set QT_QPA_PLATFORM=offscreen.
"""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from PySide6.QtCore import QEventLoop, Qt, QTimer
from PySide6.QtWidgets import QApplication

from bitlathe.app.window.launch import create_window
from bitlathe.app.window.rail import STEPS
from bitlathe.app.window.state.session import Folders

SUPPORT = Path(__file__).parents[1] / "support"
# The real command, told to leave once its event loop has painted the window.
OPEN_AND_LEAVE = """
import os, sys
from pathlib import Path
from PySide6.QtCore import QTimer
from bitlathe.app.cli.main import main
from bitlathe.app.window.rail import Rail
from bitlathe.app.window.state.session import Folders

home = Path(sys.argv.pop())
Folders.usual = lambda: Folders(home, home)
Rail.paintEvent = lambda *_: QTimer.singleShot(0, lambda: os._exit(0))
main()
"""
V3 = {"hidden_size": 7168, "intermediate_size": 18432, "moe_intermediate_size": 2048, "num_hidden_layers": 61}
V3 |= {"num_attention_heads": 128, "num_key_value_heads": 128, "n_routed_experts": 256, "vocab_size": 129280}
V3 |= {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
WRITE_LOG = "from made_up_run import *; write_log(Path(sys.argv[1]), made_up_run('out', blocks=61, experts=256))"
WRITE_CONFIG = f"from tiny import *; Path(sys.argv[1]).write_text(json.dumps(tiny_config('deepseek_v3', **{V3})))"
WRITE_PHOTO = "from PIL import Image; Image.effect_noise((4000, 3000), 64).convert('RGB').save(sys.argv[1])"
WRITE_MODEL = "from tiny import *; tiny_model(sys.argv[1], 'llama', hidden_size=1024, num_hidden_layers=8)"


def elsewhere(code, path):
    """Inputs are made in another process, so that this one holds only what the window would."""
    start = f"import sys; from pathlib import Path; sys.path.insert(0, {str(SUPPORT)!r})"
    subprocess.run([sys.executable, "-P", "-c", f"{start}; {code}", path], check=True)
    return path


def clocks(children=False):
    """CPU time tells what a machine with nothing else to do would take. A child's counts all at once, as it ends."""
    return time.perf_counter(), time.process_time() + children * sum(os.times()[2:4])


def longest_stall(condition):
    """Run the event loop until the condition holds. Gives how long it was away at most, and in CPU time, in ms."""
    loop, timer, ticks = QEventLoop(), QTimer(interval=2, timerType=Qt.TimerType.PreciseTimer), [clocks()]
    timer.timeout.connect(lambda: (ticks.append(clocks()), condition() and loop.quit()))
    timer.start()
    loop.exec()
    return np.diff(ticks, axis=0).max(axis=0) * 1000


def describe(stall):
    return "{:.0f} ms ({:.0f} ms of CPU)".format(*stall)


def stall_after(action, busy=lambda: False):
    """Until it has been painted, and whatever it set going has ended."""
    earliest = time.perf_counter() + 0.35
    QTimer.singleShot(0, action)
    return longest_stall(lambda: time.perf_counter() > earliest and not busy())


def start_up(folder):
    times = []
    for _ in range(5):
        began = clocks(children=True)
        subprocess.run([sys.executable, "-P", "-c", OPEN_AND_LEAVE, folder], check=True)
        times.append(np.subtract(clocks(children=True), began))
    print("start-up, median of 5: {:.2f} s ({:.2f} s of CPU)".format(*np.median(times, axis=0)))


def replay(window, folder):
    log, runner = elsewhere(WRITE_LOG, folder / "log.jsonl"), window.session.runner
    began, ended = time.perf_counter(), []

    def drawn():
        if not ended and window.session.shown and not runner.is_loading(window.session.shown):
            ended.append(time.perf_counter())
        return ended and time.perf_counter() > ended[0] + 0.5

    QTimer.singleShot(0, lambda: window.projects.open_log(log))
    opening = longest_stall(lambda: window.session.shown)
    stall = longest_stall(drawn)
    layers = len(window.page("run").plot.series[0].x)
    print(f"replay: {layers:,} layers in {ended[0] - began:.1f} s, longest stall {describe(stall)}")
    print(f"opening the log and showing the Run screen: {describe(opening)}")


def actions(window, folder):
    """With that run on show, and the config of DeepSeek-V3 to plan."""
    session, start, target = window.session, window.page("start"), window.page("target")
    model = elsewhere(WRITE_CONFIG, folder / "config.json")
    photo, chat = elsewhere(WRITE_PHOTO, folder / "photo.jpg"), window.page("result").prompt

    def busy():
        working = session.inspection.busy or session.remedies.busy or target.alternatives.busy or start.path.busy
        return working or start.path.pending or chat.attached.is_reading

    def each():
        yield "choose a model", partial(session.choose_model, str(model))
        for step in STEPS:
            yield f"go to {step}", partial(window.go, step)
            for look in ("dark", "light"):
                yield f"{look} theme on {step}", partial(window.set_theme, look)
        yield "go to target again", partial(window.go, "target")
        for key, cell in list(target.grid.buttons.items())[::4]:
            yield f"cell {key}", cell.click
        for chip in (*(chip for _, chip in reversed(target.presets)), *reversed(target.views.values())):
            yield chip.text(), chip.click
        yield "choose a GPU", partial(session.change, gpu="H200", tp=8, context=32768)
        for chip in (target.views["What fits"], *reversed(target.advice.orders.values())):
            yield f"{chip.text()}, with a GPU", chip.click
        yield "a GPU that is too small", partial(session.change, gpu="RTX 4090", tp=3, group_size=128)
        yield "its remedies on review", partial(window.go, "review")
        yield "take a remedy", lambda: window.page("review").remedies.use[0].click()
        yield "go to result again", partial(window.go, "result")
        yield "attach a photograph", partial(chat.attached.add, [str(photo)])
        yield "go to start again", partial(window.go, "start")
        for chip in (*start.questions.goals.values(), *start.questions.places.values())[::-1]:
            yield f"answer {chip.text()}", chip.click
        for step in ("target", "review", "sweep"):
            yield f"go to {step}, with a GGUF", partial(window.go, step)
        for size in ((1280, 720), (1920, 1080)):
            yield f"resize to {size}", partial(window.resize, *size)
            for step in STEPS:
                yield f"go to {step}, at {size}", partial(window.go, step)
        yield "help", partial(window.show_help, "Settings")

    stalls = {name: stall_after(action, busy) for name, action in each()}
    assert "torch" not in sys.modules
    print(f"the longest stalls of {len(stalls)} actions:")
    print("  by the clock, which other programs on this machine add to:", describe(max(stalls.values(), key=max)))
    for name in sorted(stalls, key=lambda name: -stalls[name][1])[:12]:
        print(f"  {name}: {describe(stalls[name])}")


def stop(window, model):
    session, runner = window.session, window.session.runner
    session.new_project()
    session.choose_model(model)
    session.start()
    longest_stall(lambda: runner.active is None or runner.summary(session.shown).layers)
    assert runner.active, session.shown_record.ending
    began = time.perf_counter()
    window.page("run").stop.click()
    longest_stall(lambda: runner.active is None)
    print(f"Stop: the child was gone after {time.perf_counter() - began:.2f} s")


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        start_up(folder)
        _app = QApplication([])
        window = create_window(Folders(folder / "data", folder / "exports"))
        longest_stall(lambda: window.isVisible())
        settled = time.perf_counter() + 5
        print(f"building the other screens: {describe(longest_stall(lambda: time.perf_counter() > settled))}")
        replay(window, folder)
        actions(window, folder)
        stop(window, sys.argv[1] if sys.argv[1:] else str(elsewhere(WRITE_MODEL, folder / "model")))
        window.shut_down()


if __name__ == "__main__":
    main()
