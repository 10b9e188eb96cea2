"""Build the desktop bundle in dist/bitlathe: `python3 packaging/start.py bundle`. It holds this environment's torch."""

import os
import shutil
import sys
from pathlib import Path

import PyInstaller.__main__
from PySide6.QtGui import QImage, QPainter
from PySide6.QtSvg import QSvgRenderer

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
ICON = ROOT / "resources" / "icons" / "bitlathe.svg"
BUILD, BUNDLE = ROOT / "build", ROOT / "dist" / "bitlathe"


def drawn_icon() -> Path:
    """In the form that Windows or macOS embeds in a program."""
    image = QImage(256, 256, QImage.Format.Format_ARGB32)
    image.fill(0)
    with QPainter(image) as painter:
        QSvgRenderer(str(ICON)).render(painter)
    path = BUILD / ("bitlathe.icns" if sys.platform == "darwin" else "bitlathe.ico")
    BUILD.mkdir(exist_ok=True)
    if not image.save(str(path)):
        sys.exit(f"Qt cannot write {path}.")
    return path


def main() -> None:
    os.environ["BITLATHE_ICON"] = str(drawn_icon())
    places = ["--distpath", str(BUNDLE.parent), "--workpath", str(BUILD)]
    PyInstaller.__main__.run([str(HERE / "bitlathe.spec"), "--noconfirm", "--log-level", "WARN", *places])
    desktop = [HERE / name for name in ("bitlathe.desktop", "bitlathe.xml", "install-desktop-entry")]
    for path in (ROOT / "LICENSE", ICON, *(desktop if sys.platform == "linux" else [])):
        shutil.copy(path, BUNDLE)
    print(f"The bundle is in {BUNDLE}.")


if __name__ == "__main__":
    main()
