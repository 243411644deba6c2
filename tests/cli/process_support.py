"""Running tensorop as a real process, through pipes or on a terminal."""

import contextlib
import os
import pty
import re
import subprocess
import sys
import termios

TENSOROP = [sys.executable, "-m", "tensorop_cli"]
_STYLE_SETTINGS = ("NO_COLOR", "FORCE_COLOR", "COLUMNS", "LINES")


def environment(**extra):
    inherited = {name: text for name, text in os.environ.items() if name not in _STYLE_SETTINGS}
    return inherited | {"TERM": "xterm"} | extra


def on_a_terminal(command, columns=80, **extra):
    """The exit code, and all that the command sent to the terminal."""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (50, columns))
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    shown = b""
    with subprocess.Popen(command, env=environment(**extra), **streams) as process:
        os.close(theirs)
        # Linux ends a terminal's output with an error.
        with contextlib.suppress(OSError):
            while block := os.read(ours, 65536):
                shown += block
    os.close(ours)
    return process.returncode, shown.decode().replace("\r\n", "\n")


def unstyled(text):
    return re.sub(r"\x1b\[[0-9;]*m", "", text)
