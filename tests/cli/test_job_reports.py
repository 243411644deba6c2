"""What an op or a chain tells a person."""

import re
from pathlib import Path

import h5py
import numpy as np
import pytest

from tensorop_cli.native.cpu.library import runnable

SAMPLE = f"{Path(__file__).parents[2]}/samples/distilgpt2.h5:block3"
HEADS = "f32[1,32,12,64]:(24576,64,2048,1)"


def rows(report):
    """The cells of each line that has a label, by that label."""
    cells = (re.split(r"  +", line) for line in report.splitlines())
    return {label: rest for label, *rest in cells if label}


def sentence(text):
    return " ".join(text.split())


@pytest.fixture
def x(cli):
    np.save("x.npy", np.arange(24, dtype=np.float32).reshape(4, 6))
    return "x.npy"


def test_the_main_job(cli):
    affine = "--weight", f"{SAMPLE}/weight", "--bias", f"{SAMPLE}/bias"
    outcome = cli("layernorm", f"{SAMPLE}/x", *affine, "-o", "out.h5")
    assert (outcome.code, outcome.stderr) == (0, "")
    shown = rows(outcome.stdout)
    assert shown["x"] == ["float32", "(1, 32, 768)", "(24576, 768, 1)", "yes", "96 KiB", "input"]
    assert (
        shown["weight"] == shown["bias"] == ["float32", "(768,)", "(1,)", "yes", "3 KiB", "input"]
    )
    assert shown["y"] == [*shown["x"][:-1], "new"]
    assert (
        shown["mean"] == shown["rstd"] == ["float32", "(1, 32)", "(32, 1)", "yes", "128 B", "new"]
    )
    assert shown["op"] == ["layernorm --eps 1e-05 --axis 2"]
    assert shown["backend"][0].startswith(f"numpy, kernel {runnable()[0]}, ")
    for phase in ("read", "compute", "write"):
        assert re.fullmatch(r"[\d.]+ m?s <?[\d.]+ GB/s", " ".join(shown[phase]))
    assert shown["wrote"] == ["out.h5:y, out.h5:mean, out.h5:rstd"]


def test_the_kernel_that_was_asked_for_is_named(cli, x):
    assert "kernel array" in cli("norm", x, "--kernel", "array").stdout


def test_views_show_their_strides_and_offsets(cli, x):
    shown = rows(cli("broadcast", f"{x}[1:2,::-2]", "--to", "5,3").stdout)
    assert shown["x"] == ["float32", "(1, 3)", "(6, -2) +11", "no", "12 B", "view"]
    assert shown["y"] == ["float32", "(5, 3)", "(0, -2) +11", "no", "60 B", "view"]


def test_a_reshape_that_copies_says_why(cli):
    why = (
        "axes 2 and 3 cannot merge, because axis 2 has stride 2048 and would need 64 "
        "(axis 3's stride 1 x its size 64); this is a contiguous tensor with axes 1 and 2 "
        "swapped; a copy costs 96 KiB"
    )
    allowed = cli("reshape", HEADS, "--to", "1,32,768")
    assert (allowed.code, rows(allowed.stdout)["y"][-1]) == (0, "copy")
    assert why in sentence(allowed.stdout)
    forbidden = cli("reshape", HEADS, "--to", "1,32,768", "--copy", "never")
    assert (forbidden.code, forbidden.stdout) == (1, "")
    assert why in forbidden.stderr
    view = cli("reshape", HEADS, "--to", "32,3,4,64", "--copy", "never")
    assert (view.code, rows(view.stdout)["y"][-1]) == (0, "view")


def test_a_failed_broadcast_marks_the_axis(cli):
    assert cli("broadcast", "f32[3,40,5]", "--to", "2,3,7,5").stderr.splitlines()[1:4] == [
        "  x          3  40  5",
        "  target  2  3   7  5",
        "                ^^",
    ]


def test_a_chain_marks_the_step_that_forces_a_copy(cli):
    steps = "reshape --to 32,12,64", "permute --dims 1,0,2", "reshape --to 12,-1", "rmsnorm"
    report = cli("chain", "f16[32,768]", *steps).stdout
    shown = rows(report)
    labels = "1 reshape", "2 permute", "3 reshape", "4 rmsnorm", "4 rstd"
    assert [(shown[label][1], shown[label][2], shown[label][-1]) for label in labels] == [
        ("(32, 12, 64)", "(768, 64, 1)", "view"),
        ("(12, 32, 64)", "(64, 768, 1)", "view"),
        ("(12, 2048)", "(2048, 1)", "COPY"),
        ("(12, 2048)", "(2048, 1)", "new"),
        ("(12,)", "(1,)", "new"),
    ]
    assert "step 3 reshape --to 12,2048 --copy auto copy: axes 1 and 2" in sentence(report)


@pytest.mark.parametrize(
    "line",
    [
        "norm --like torch",
        "norm --p -inf --dim -2",
        "rmsnorm --normalized-shape 4,6 --like torch --out-dtype f16",
        "groupnorm --groups 3",
        "reshape --to 0,-1,2 --like onnx",
    ],
)
def test_the_reported_parameters_can_be_typed_again(cli, x, line):
    op, *flags = line.split()
    (reported,) = rows(cli(op, x, *flags).stdout)["op"]
    first = cli(op, x, *flags, "--json").record
    again = cli(op, x, *reported.split()[1:], "--json").record
    assert (again["params"], again["outputs"]) == (first["params"], first["outputs"])


def test_a_dry_run_shows_the_plan_and_writes_nothing(cli, x):
    shown = rows(cli("layernorm", x, "--dry-run", "-o", "y.npy").stdout)
    assert re.fullmatch(r"1 pass over 1 tile, in [\d.]+ K?i?B of working memory", shown["plan"][0])
    assert shown["dry run"] == ["would write y.npy"]
    assert "compute" not in shown
    assert [path.name for path in Path().iterdir()] == [x]


def test_the_report_says_when_nothing_was_computed_or_written(cli, x):
    assert "nothing was computed" in cli("layernorm", x, "--weight", "f32[6]").stdout
    assert rows(cli("layernorm", x).stdout)["wrote"][0].startswith("nothing")


def test_repeats_are_summarised(cli, x):
    (summary,) = rows(cli("norm", x, "--repeat", 7).stdout)["repeat"]
    assert re.fullmatch(r"7 runs: min .+, median .+, max .+", summary)


NAMES = {
    "w[red]": "w[red]",
    "x[b]y": "x[b]y",
    "a:smile:b": "a:smile:b",
    "clear\x1b[2J": "clear\\x1b[2J",
    "one\nerror: two": "one\\nerror: two",
    "back\rover\u202e": "back\\rover\\u202e",
}


@pytest.mark.parametrize(("name", "shown"), NAMES.items(), ids=list(map(ascii, NAMES)))
def test_names_stay_text(cli, x, name, shown):
    with h5py.File("in.h5", "w") as file:
        file[name] = file["other"] = np.ones(6, np.float32)
    outcomes = [
        cli("chain", x, f"layernorm --weight 'in.h5:{name}'"),
        cli("norm", x, "-o", f"{name}.npy".replace(":", "_")),
        cli("norm", "in.h5:absent"),
        cli("layernorm", x, "--like", name),
    ]
    assert [outcome.code for outcome in outcomes] == [0, 0, 2, 2]
    for outcome in outcomes:
        text = outcome.stdout + outcome.stderr
        assert shown.replace(":", "_") in text.replace(":", "_")
        assert text.replace("\n", "").isprintable()
