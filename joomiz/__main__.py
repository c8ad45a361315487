"""The `joomiz` process. A small command spends most of its time starting and ending."""

import atexit
import gc
import io
import os
import sys
import threading
from typing import NoReturn


def main() -> None:
    # Imports and large plans make many objects and almost no cycles, so looking for cycles often is time lost.
    gc.set_threshold(50_000)
    from joomiz.cli.main import joomiz

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        joomiz(prog_name="joomiz")
    except SystemExit as ending:
        if isinstance(ending.code, int) and threading.active_count() == 1:
            _leave(ending.code)
        raise


def _leave(code: int) -> NoReturn:
    """Ends as Python would, but without freeing every object first, which is a tenth of a short command's time."""
    atexit._run_exitfuncs()
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    os._exit(code)


if __name__ == "__main__":
    main()
