"""Help, the version, misspelt commands and shell completion."""

import os
import re
import shlex
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from process_support import environment

from tensorop_cli import __version__
from tensorop_cli.cli.parsing import parse
from tensorop_cli.cli.registry import NAMES, load_command
from tensorop_cli.ops import OPS


@pytest.fixture(autouse=True)
def _eighty_columns(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


def example_in(help):
    *_, heading, example = help.splitlines()
    assert heading == "Example:"
    program, *argv = shlex.split(example)
    assert program == "tensorop"
    return argv


@pytest.mark.parametrize("name", NAMES)
def test_help_shows_every_flag_and_an_example(cli, name):
    outcome = cli(name, "--help")
    assert (outcome.code, outcome.stderr) == (0, "")
    assert outcome.stdout == cli(name, "-h").stdout
    assert re.match(rf"Usage: tensorop {name} [A-Z. ]*\[OPTIONS\]\n", outcome.stdout)
    assert max(map(len, outcome.stdout.splitlines()[:-1])) <= 80
    parser = load_command(name).parser
    for param in parser.params:
        assert all(flag in outcome.stdout for flag in param.opts if flag.startswith("-"))
        assert "".join(param.help.split()) in "".join(outcome.stdout.split())
    command, *words = example_in(outcome.stdout)
    assert command == name
    parse(parser, words)


@pytest.mark.parametrize("name", [*OPS, "chain"])
def test_the_example_of_an_op_runs(cli, name):
    shapes = {"x": (32, 32), "dy": (32, 32), "w": 32, "b": 32, "bias": 768, "nchw": (1, 2, 3, 4)}
    for file, shape in {**shapes, "output": (32, 32)}.items():
        np.save(file, np.ones(shape, np.float32))
    np.save("target", np.arange(32))
    outcome = cli(*example_in(cli(name, "--help").stdout))
    assert outcome.code == 0, outcome.stderr


def test_top_level_help_lists_every_command(cli):
    asked, bare = cli("--help"), cli()
    assert (asked.code, bare.code) == (0, 2)
    assert asked.stdout == bare.stdout
    assert max(map(len, asked.stdout.splitlines())) <= 80
    assert [name for name in NAMES if f"\n  {name}  " not in asked.stdout] == []
    assert example_in(asked.stdout)[0] in OPS


@pytest.mark.parametrize("name", NAMES)
def test_the_manual_names_every_flag(name):
    manual = (Path(__file__).parents[2] / "docs/commands.md").read_text()
    documented = set(re.findall(r"--(?:no-)?([a-z][a-z-]*)", manual))
    flags = {flag for param in load_command(name).parser.params for flag in param.opts}
    assert f"`{name}" in manual
    assert {flag[2:] for flag in flags if flag.startswith("--")} - documented == set()


def test_version(cli):
    assert cli("--version")[:3] == (0, f"tensorop {__version__}\n", "")


@pytest.mark.parametrize(
    ("argv", "mention"),
    [
        (["layer_norm", "x.npy"], "'layernorm'"),
        (["--quiet", "norm", "x.npy"], "--quiet"),
        (["norm", "x.npy", "--keepdim"], "--keepdims"),
        (["reshape", "x.npy", "--to", "2", "3"], "3"),
        (["chain", "x.npy"], "STEP"),
    ],
)
def test_bad_usage(cli, argv, mention):
    outcome = cli(*argv)
    assert (outcome.code, outcome.stdout) == (2, "")
    assert mention in outcome.stderr
    assert "--help" in outcome.stderr


def test_completion_in_bash():
    script = """
        eval "$(_TENSOROP_COMPLETE=source_bash tensorop)"
        complete -p tensorop
        offer() {
            COMP_WORDS=(tensorop "$@") COMP_CWORD=$#
            _tensorop_completion tensorop
            echo "${COMPREPLY[*]}"
        }
        offer layern
        offer groupnorm x.npy --gr
        offer norm x.npy --like ""
        offer norm x.
    """
    path = f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-c", script], env=environment(PATH=path), capture_output=True, text=True
    )
    registered, *offers = done.stdout.splitlines()
    # With nothing on offer, bash falls back on file names.
    assert "-o default" in registered
    assert offers == ["layernorm layernorm-backward", "--groups", "torch megengine onnx ascend", ""]
