"""What the release did, later versions still do. record.py took the expectations from the release.

| Level | Compares |
|---|---|
| Never | Times, kernel names, worker counts and the version: observe.py masks them |
| By default | Exit codes, JSON fields, messages, flags, signatures and files; more may be added |
| TENSOROP_EXACT_RECORD=1 | Also reports, help, evidence and plans; nothing may be added |

The exact level is for a refactoring, on a machine like the one that made the record.
"""

import difflib
import json
import math
import os
import re

import observe
import pytest

EXACT = os.environ.get("TENSOROP_EXACT_RECORD") == "1"
RECORDED = dict(json.loads(line) for line in observe.RECORDED.read_text().splitlines())

MAY_GROW = {"not_shown", "flags", "timing", "test", "bases"}
"""Lists in which each recorded item must still be present, anywhere."""

_NAME = "|".join([*observe.COMMANDS, "NPY", r"b?f(?:loat)?\d+\w*", r"u?i(?:nt)?\d+", r"\.\w+"])
_LIST_OF_NAMES = re.compile(rf"(?<!\w)(?:{_NAME})(?![\w-])(?:, [\w.-]+)+(?:,? (?:or|and) [\w.-]+)?")
_SUGGESTED_FLAGS = re.compile(r" \(Possible options: [^)]*\)")


def promised(value, name=None):
    """The value without what later versions are free to change."""
    if name == "report":
        return bool(value)
    if name == "causes":
        return [{"id": cause["id"], "fields": dict.fromkeys(cause)} for cause in value[:1]]
    if name == "plans":
        return [dict.fromkeys(plan) for plan in value[:1]]
    if name == "bad":  # A function's error now names the keyword where it named the flag.
        return [
            promised(each).removeprefix("--") if isinstance(each, str) else each for each in value
        ]
    if name == "probes":
        return {probe["name"]: promised(probe) for probe in value}
    if isinstance(value, dict):
        return {key: promised(each, key) for key, each in value.items()}
    if isinstance(value, list):
        return [promised(each) for each in value]
    return (
        _SUGGESTED_FLAGS.sub("", _LIST_OF_NAMES.sub("NAMES", value))
        if isinstance(value, str)
        else value
    )


def differences(old, new, exact, path=""):
    """One line for each way in which `new` departs from `old`."""
    if isinstance(old, dict) and isinstance(new, dict):
        yield from (f"{path}.{key}: missing" for key in old if key not in new)
        yield from (f"{path}.{key}: added" for key in new if exact and key not in old)
        for key in (key for key in old if key in new):
            yield from differences(old[key], new[key], exact, f"{path}.{key}")
    elif isinstance(old, list) and isinstance(new, list) and not exact and _may_grow(path):
        yield from (f"{path}: lost {item!r}" for item in old if item not in new)
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, exact, f"{path}[{index}]")
    elif isinstance(old, str) and isinstance(new, str) and "\n" in old + new and old != new:
        lines = difflib.unified_diff(old.splitlines(), new.splitlines(), n=0, lineterm="")
        yield "\n    ".join([f"{path}:", *list(lines)[2:14]])
    elif not _same(old, new):
        yield f"{path}: was {old!r:.300}, is {new!r:.300}"


def _may_grow(path):
    return path.rpartition(".")[2] in MAY_GROW


def _same(old, new):
    if {type(old), type(new)} <= {int, float} and float in (type(old), type(new)):
        return math.isclose(old, new, rel_tol=1e-6, abs_tol=1e-12)
    return type(old) is type(new) and old == new


@pytest.mark.parametrize("case", RECORDED)
def test_as_released(case):
    old, new = RECORDED[case], json.loads(json.dumps(observe.observe(case)))
    if not EXACT:
        old, new = promised(old), promised(new)
    if found := list(differences(old, new, EXACT)):
        pytest.fail("\n  ".join([f"tensorop {case}", *found[:12]]), pytrace=False)


def test_every_case_is_recorded():
    assert observe.cases() == list(RECORDED)


def test_a_batch_resumes_from_the_journal_of_the_release():
    with observe.fresh_folder():
        observe.write_journal(".tensorop-done.txt.journal", observe.JOURNAL.read_text())
        seen = observe.run("batch done.txt --jobs 1 --resume --json")
    reasons = [record.get("skip", {}).get("reason") for record in seen["records on stdout"]]
    assert (seen["exit"], reasons) == (0, ["done", "done"])


@pytest.mark.parametrize(
    ("old", "new", "is_break"),
    [
        ({"a": 1}, {"a": 1, "b": 2}, False),
        ({"a": 1}, {"b": 1}, True),
        ({"a": 1}, {"a": True}, True),
        ({"a": [1.0]}, {"a": [1.00001]}, True),
        ({"a": [1]}, {"a": [1, 2]}, True),
        ({"not_shown": ["a"]}, {"not_shown": ["b", "a"]}, False),
        ({"not_shown": ["a"]}, {"not_shown": ["b"]}, True),
        ({"causes": [{"id": "a", "fix": "b"}]}, {"causes": [{"id": "a", "fix": "c"}]}, False),
        ({"causes": [{"id": "a"}]}, {"causes": [{"id": "b"}, {"id": "a"}]}, True),
        ({"hint": "Use f16, f32 or f64."}, {"hint": "Use f16, e4m3, f32 or f64."}, False),
        ({"hint": "Use f16, f32 or f64."}, {"hint": "Avoid f16, f32 or f64."}, True),
    ],
)
def test_what_counts_as_a_break(old, new, is_break):
    assert any(differences(promised(old), promised(new), exact=False)) == is_break
    assert any(differences(old, new, exact=True))
