"""What each release did, later versions still do. record.py took the expectations from them.

| Level | Compares |
|---|---|
| Never | Times, kernel names, worker counts and the version: observe.py masks them |
| By default | Exit codes, JSON fields, messages, flags, signatures and files; more may be added |
| TENSOROP_EXACT_RECORD=1 | Also reports, help, evidence and plans; nothing may be added |

The exact level is for a refactoring, on a machine like the one that made the last record.
List a change that is meant in changes.txt.
"""

import difflib
import json
import math
import os
import re

import observe
import pytest

EXACT = os.environ.get("TENSOROP_EXACT_RECORD") == "1"
RECORDED = {
    (release, case): seen
    for release in observe.RELEASES
    for case, seen in map(json.loads, observe.lines_of(release / "recorded.jsonl"))
}
CHANGES = [line.split(" | ") for line in observe.lines_of(observe.HERE / "changes.txt")]

MAY_GROW = {"not_shown", "flags", "timing", "test", "bases", "not_tried"}
"""Lists in which each recorded item must still be present, anywhere."""

_COMMANDS = dict.fromkeys(case.split()[0] for _, case in RECORDED if case.endswith(" --help"))
_NAME = "|".join([*_COMMANDS, "NPY", r"b?f(?:loat)?\d+\w*", r"u?i(?:nt)?\d+", r"\.\w+"])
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
    if name in ("probes", "tried"):
        return {each["name"]: promised(each) for each in value}
    if name == "findings":
        return [promised(each | {"check": dict.fromkeys(each["check"])}) for each in value[:1]]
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


def fits(pattern, text):
    return re.fullmatch(".*".join(map(re.escape, pattern.strip().split("*"))), text, re.DOTALL)


def unlisted(case, found, changes):
    meant = [f"{path.strip()}*" for cases, path, _ in changes if fits(cases, case)]
    return [line for line in found if not any(fits(path, line) for path in meant)]


@pytest.mark.parametrize(
    ("release", "case"), RECORDED, ids=lambda each: getattr(each, "name", each)
)
@pytest.mark.filterwarnings("ignore:a finite result overflowed")
def test_as_released(release, case):
    old, new = RECORDED[release, case], json.loads(json.dumps(observe.observe(release, case)))
    exact = EXACT and release == observe.RELEASES[-1]
    if not exact:
        old, new = promised(old), promised(new)
    if found := unlisted(case, differences(old, new, exact), CHANGES):
        advice = "If that is meant, list it in tests/release/changes.txt."
        pytest.fail("\n  ".join([f"tensorop {case}", *found[:12], advice]), pytrace=False)


def test_every_case_is_recorded():
    listed = [(release, case) for release in observe.RELEASES for case in observe.cases(release)]
    assert listed == list(RECORDED)


def test_each_listed_change_names_a_case_and_gives_a_reason():
    for cases, path, reason in CHANGES:
        assert any(fits(cases, case) for _, case in RECORDED), cases
        assert path.strip() and reason.strip(), cases


def test_a_listed_change_excuses_no_other():
    found, changes = (
        [".exit: was 0, is 1", ".a[0].b: missing"],
        [("norm * --json", "*[0].b", "Why")],
    )
    assert unlisted("norm x.npy --json", found, changes) == found[:1]
    assert unlisted("norm x.npy", found, changes) == found


@pytest.mark.parametrize("release", observe.RELEASES, ids=lambda each: each.name)
def test_a_batch_resumes_from_the_journal_of_a_release(release):
    with observe.fresh_folder(release):
        observe.write_journal(".tensorop-done.txt.journal", (release / "journal.sql").read_text())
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
