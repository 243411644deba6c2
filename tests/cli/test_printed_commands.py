"""A command that a report prints works when it is pasted, whatever the names in it hold."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from tensorop_cli.cli.terminal import printable_command

KEY = "a\x1b[31m\n\t7 'b' \\n%s$x\u202ec"


def pasted(command, shell="sh"):
    """The words that a shell gives tensorop."""
    assert command.isprintable()
    script = f"tensorop() {{ printf '%s\\0' \"$@\"; }}; {command}"
    printed = subprocess.run([shell, "-c", script], capture_output=True, check=True).stdout
    return os.fsdecode(printed).split("\0")[:-1]


@pytest.mark.parametrize("word", [KEY, "", "-\x01", "\udcff\x7f\x85", "a\n\n", "\\c\r", '!`"\t'])
def test_any_word_reaches_the_command(word):
    assert pasted(printable_command(["tensorop", word]), "bash") == [word]


def compared(cli, key):
    for name, value in ("got", 1), ("want", 2):
        save_file({key: np.full(3, value, "f4"), "same": np.ones(2, "f4")}, f"{name}.safetensors")
    return cli("compare", "got.safetensors", "want.safetensors").stdout.split("for detail: ")[1]


def test_compare(cli):
    done = cli(*pasted(compared(cli, KEY).strip()))
    assert done.code == 1 and "3 of 3" in done.stdout


def test_no_command_is_printed_for_a_key_that_none_can_name(cli):
    assert compared(cli, "a\0b").startswith("no command")


def test_probe(cli):
    done = cli("probe", "norm", "--shape", "2,8", "-o", f"p.h5:{KEY}/")
    words = pasted(done.stdout.splitlines()[-1])
    assert KEY in words[1] and cli(*words[:2]).code == 0


def test_verify(cli):
    Path("k.py").write_text("def f(x): return x")
    done = cli("verify", "softmax", "k.py:f", "--width", 2, "--dtype", "f32", "-o", f"f.h5:{KEY}/")
    assert cli(*pasted(done.stdout.splitlines()[-1])).code == 1
