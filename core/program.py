"""Starting this program again as a child process."""

import sys

RANK_COMMAND = "_rank"


def own_command(*arguments: str) -> list[str]:
    """In a bundle the executable is the program. `-P` keeps the working folder's files from posing as modules."""
    interpreter = [] if getattr(sys, "frozen", False) else ["-P", "-m", "bitlathe"]
    return [sys.executable, *interpreter, *arguments]
