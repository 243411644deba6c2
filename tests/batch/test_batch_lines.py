"""Reading a batch file, and what is reported of each line."""

import json
import os
from pathlib import Path

import numpy as np
import oracle
import pytest
from batch_support import batch, contents, load, normal, outcomes, save_inputs, write_lines

PLAIN = (
    "# sums\nnorm x.npy --p 1 -o 'a b.npy'\n\nchain x.npy 'permute --dims 1,0' norm -o c#1.npy\n"
)
SAVED = {
    "plain": PLAIN,
    "crlf": PLAIN.replace("\n", "\r\n"),
    "cr": PLAIN.replace("\n", "\r"),
    "byte-order mark": "\ufeff" + PLAIN,
    "joined files": PLAIN.replace("chain", "\ufeffchain"),
    "no last newline": PLAIN.strip(),
    "leading tensorop": PLAIN.replace("\nnorm", "\ntensorop norm"),
    "tabs and padding": PLAIN.replace(" -o ", "\t-o\t").replace("\n", " \n  "),
    "trailing comments": PLAIN.replace(".npy'\n", ".npy'  # it's one; $5 \\\n"),
    "double quotes": PLAIN.replace("'", '"'),
    "escaped space": PLAIN.replace("'a b.npy'", "a\\ b.npy"),
    "continued": PLAIN.replace(" -o 'a b.npy'\n", " \\\n  -o 'a b.npy'"),
    "equals signs": PLAIN.replace("--p ", "--p=").replace("-o ", "--output="),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(cli, form):
    (x,) = save_inputs("x")
    Path("jobs.txt").write_bytes(SAVED[form].encode())
    code, records = batch(cli, None)
    assert (code, [each["line"] for each in records]) == (0, [2, 4])
    oracle.check("norm", x, {"p": 1}, load("a b.npy"))
    oracle.check("norm", x.T, {}, load("c#1.npy"))


def test_standard_input_and_paths_from_the_working_directory(cli):
    (x,) = save_inputs("x")
    os.mkdir("lists")
    Path("lists/jobs.txt").write_text("norm x.npy -o a.npy")
    assert cli("batch", "lists/jobs.txt").code == 0
    assert cli("batch", "-", stdin=b"norm x.npy -o b.npy\n").code == 0
    for name in ("a.npy", "b.npy"):
        oracle.check("norm", x, {}, load(name))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("layernrom x.npy", "Did you mean layernorm?"),
        ("tensorop", "not a command"),
        ("batch jobs.txt", "not a command that a batch runs"),
        ("norm x.npy --pp 3", "--pp"),
        ("norm x.npy extra", "extra"),
        ("norm x.npy --p three", "'three' is not a number"),
        ("norm 'x.npy", "Pair its quotes"),
        ("norm x.npy --help", "no help"),
        ("norm - -o y.npy", "pipe"),
        ("norm x.npy -o -", "pipe"),
        ("norm x.npy > report.txt", "> needs a shell"),
        ("norm x.npy -o y.npy; touch other", "; needs a shell"),
        ("norm x.npy -o $OUT.npy", "$OUT needs a shell"),
        ("norm x.npy -o out\\y.npy", "Separate folders with /"),
        ("norm x.npy -o \u201cy.npy\u201d", "\\u201c"),
        ("norm\u00a0x.npy", "\\xa0"),
        ("norm \x1b[32mx.npy\x1b[0m", "control code \\x1b"),
        ("norm x.npy -o nowhere/y.npy", "no folder"),
    ],
)
def test_a_bad_line_names_its_cause_and_the_rest_go_on(cli, line, cause):
    save_inputs("x")
    write_lines(["# first", line, "norm x.npy"])
    before = contents()
    outcome = cli("batch", "jobs.txt")
    assert outcome.code == 2
    assert outcome.stderr.startswith("error: line 2: ")
    assert cause in outcome.stderr
    assert outcome.stdout.split()[:3] == ["failed:", "line", "2"]
    assert "1 ok, 1 failed" in outcome.stdout
    assert contents() == before


def test_quoted_shell_syntax_is_part_of_a_name(cli):
    save_inputs("x")
    assert batch(cli, ["norm x.npy -o '$(a);b\\c.npy'"])[0] == 0
    assert os.path.exists("$(a);b\\c.npy")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("norm x.npy -o y.npy\n".encode("utf-16"), "not UTF-8 text"),
        (b"norm x.npy -o y.npy\n" + b"x" * 2_000_000, "line 2 is past the limit"),
    ],
    ids=["utf-16", "endless line"],
)
def test_a_file_that_is_not_a_batch_is_refused_before_any_line_runs(cli, content, cause):
    save_inputs("x")
    Path("jobs.txt").write_bytes(content)
    outcome = cli("batch", "jobs.txt", "--json")
    assert (outcome.code, outcome.record["command"]) == (2, "batch")
    assert cause in outcome.record["error"]["message"]
    assert sorted(os.listdir()) == ["jobs.txt", "x.npy"]


def test_missing_and_empty_files(cli):
    assert cli("batch", "jobs.txt").code == 2
    assert batch(cli, ["# nothing yet"]) == (0, [])
    assert os.listdir() == ["jobs.txt"]


def test_a_record_is_that_of_the_command_alone_with_its_line(cli):
    save_inputs("x", "dy")
    lines = [
        "layernorm x.npy --eps 0.5 -o out.h5:ln/",
        "layernorm-backward x.npy --dy dy.npy --mean out.h5:ln/mean --rstd out.h5:ln/rstd",
        "reshape 'f32[2,?]' --to -1",
        "compare x.npy dy.npy",
        "inspect out.h5 x.npy",
        "reshape 'x.npy[:,::2][::2]' --to 6 --copy never",
    ]
    _, records = batch(cli, lines)
    os.remove("out.h5")
    for number, (line, record) in enumerate(zip(lines, records, strict=True), 1):
        alone = cli(*line.replace("'", "").split(), "--json").record
        assert record | {"timing": None} == alone | {"timing": None, "line": number}


def test_the_exit_code_is_the_highest_of_the_jobs(cli):
    save_inputs("x", "z")
    mismatch, missing = "compare x.npy z.npy", "norm absent.npy"
    assert batch(cli, ["compare x.npy x.npy"])[0] == 0
    assert batch(cli, [mismatch, "norm x.npy"])[0] == 1
    assert batch(cli, [mismatch, missing, mismatch])[0] == 2
    assert batch(cli, ["broadcast x.npy --to 99999999999999,4,6 -o big.npy", missing])[0] == 3


def test_reports_are_printed_for_listings_and_mismatches_only(cli):
    save_inputs("x", "z")
    write_lines(["norm x.npy", "inspect z.npy", "compare x.npy z.npy", "inspect x.npy --json"])
    lines = cli("batch", "jobs.txt").stdout.splitlines()
    assert [each for each in lines if each.startswith("line ")] == [
        "line 2: inspect",
        "line 3: compare",
    ]
    assert json.loads(lines[-3])["line"] == 4
    assert lines[-2] == "mismatched: line 3 (x.npy)"
    assert lines[-1].endswith("3 ok, 1 mismatched")
    assert len(cli("batch", "jobs.txt", "-q").stdout.splitlines()) == 1


def test_a_crash_in_one_job_ends_no_other(cli, monkeypatch):
    save_inputs("x")
    monkeypatch.setattr("tensorop_cli.jobs.execution.run_chain", lambda *_: 1 / 0)
    code, records = batch(cli, ["norm x.npy -o y.npy", "inspect x.npy"])
    assert (code, outcomes(records)) == (3, ["error", "ok"])
    assert "ZeroDivisionError" in records[0]["error"]["message"]


def test_a_dry_run_checks_lines_against_what_earlier_ones_would_write(cli):
    save_inputs("x", "old")
    np.save("sizes.npy", [3, 8])
    lines = {
        "permute x.npy --dims 1,0 -o out.h5:t": "ok",
        "layernorm out.h5:t -o out.h5:ln/": "ok",
        "norm 'out.h5:ln/y[:2]' -o n.npy": "ok",
        "reshape n.npy --to 5 -o r.npy": "error",
        "norm r.npy": "input_failed",
        "norm x.npy -o old.npy": "error",
        "norm x.npy -o out.h5:t": "error",
        "compare n.npy absent.npy": "error",
        "compare n.npy x.npy": "ok",
        "reshape sizes.npy --to 2 -o s.npy": "ok",
        "reshape x.npy --to-from s.npy -o u.npy": "not_checked",
        "norm u.npy": "not_checked",
        "inspect out.h5:ln": "not_checked",
        "norm x.npy --check n.npy --ulps 2": "ok",
        "norm x.npy --check absent.npy": "error",
        "compare x.npy x.npy --rtol small": "error",
    }
    write_lines(lines)
    names = sorted(os.listdir())
    code, records = batch(cli, None, "--dry-run")
    assert (code, outcomes(records)) == (2, list(lines.values()))
    assert records[2]["inputs"]["x"]["ref"] == "out.h5:ln/y[:2]"
    assert records[2]["outputs"]["y"]["shape"] == [2, 1]
    assert "line 1" in records[6]["error"]["message"]
    assert sorted(os.listdir()) == names


def test_jobs_share_the_memory_budget_unless_a_line_has_its_own(cli):
    np.save("x.npy", normal(512, 512))
    lines = ["layernorm x.npy", "layernorm x.npy --memory 64MiB"]
    _, (shared, own) = batch(cli, lines, "--dry-run", "--jobs", 4, "--memory", "1MiB")
    assert shared["plans"][0]["memory_bytes"] <= 256 << 10
    assert own["plans"][0]["memory_bytes"] > 1 << 20
