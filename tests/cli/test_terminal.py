"""On a real terminal: width, colour and the progress bar."""

import re
import subprocess
import sys

import numpy as np
import pytest
from process_support import TENSOROP, environment, on_a_terminal, unstyled

HEADS = "reshape --to 1,32,12,64", "permute --dims 0,2,1,3", "reshape --to 1,-1"

# No job is sure to be long on every machine, so the bar is made due at once.
EAGER_BAR = [
    sys.executable,
    "-c",
    "from tensorop_cli.cli import main, terminal; terminal._SECONDS_BEFORE_A_BAR = 0; main.main()",
]


def narrow_report(*argv):
    _, shown = on_a_terminal([*TENSOROP, *argv])
    lines = unstyled(shown).splitlines()
    assert max(map(len, lines)) <= 80
    return lines


def test_a_chain_of_four_axes_keeps_a_step_to_a_line():
    lines = narrow_report("chain", "f32[1,32,768]", *HEADS)
    assert lines[3].split()[:5] == ["2", "permute", "float32", "(1,12,32,64)", "(24576,64,768,1)"]
    assert lines[4].split()[-1] == "COPY"


def test_many_axes_show_each_stride_under_its_size():
    shape = tuple(range(2, 14))
    lines = narrow_report("norm", f"u8{list(shape)}", "--dim", "all", "--no-keepdims")
    x = lines[1 : next(n for n, line in enumerate(lines) if line.startswith("y: new"))]
    sizes, strides = ([int(n) for line in x[row::2] for n in line.split()[1:]] for row in (0, 1))
    assert sizes == list(shape)
    assert strides == [int(np.prod(shape[axis + 1 :])) for axis in range(len(shape))]
    ends = [[word.end() for word in re.finditer(r"\d+", line)] for line in x]
    assert ends[::2] == ends[1::2]


def test_an_error_is_wrapped_between_words(cli):
    argv = "reshape", "f32[32,12,64]:(64,2048,1)", "--to", "-1", "--copy", "never"
    assert " ".join(narrow_report(*argv)).split() == cli(*argv).stderr.split()


def test_colour_is_only_for_a_terminal_that_wants_it():
    command = [*TENSOROP, "chain", "f32[1,32,768]", *HEADS]
    assert "\x1b[1;33mCOPY" in on_a_terminal(command)[1]
    assert "\x1b" not in on_a_terminal(command, NO_COLOR="1")[1]
    piped = subprocess.run(command, env=environment(FORCE_COLOR="1"), capture_output=True)
    assert b"COPY" in piped.stdout
    assert b"\x1b" not in piped.stdout


@pytest.mark.parametrize(
    ("flags", "settings", "has_bar"),
    [([], {}, True), (["-q"], {}, False), ([], {"NO_COLOR": "1"}, False)],
)
def test_the_progress_bar(tmp_path, flags, settings, has_bar):
    np.save(tmp_path / "x.npy", np.ones((256, 256), np.float32))
    argv = ["layernorm", tmp_path / "x.npy", "--memory", "64KiB", *flags]
    code, shown = on_a_terminal([*EAGER_BAR, *argv], **settings)
    assert code == 0
    assert ("100%" in shown) == has_bar
    # The cursor comes back if it was hidden.
    assert shown.count("\x1b[?25l") == shown.count("\x1b[?25h") == has_bar


def test_no_progress_bar_off_a_terminal(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((256, 256), np.float32))
    done = subprocess.run([*EAGER_BAR, "layernorm", tmp_path / "x.npy"], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
