"""`--junit`: results as the JUnit XML that CI servers show."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from typing import Literal, NamedTuple

from tensorop_cli.cli.parsing import flag
from tensorop_cli.core.errors import InputError

JUNIT = flag("--junit", "FILE", "Also write the results as JUnit XML, replacing FILE.")
_NOT_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class JunitCase(NamedTuple):
    name: str
    outcome: Literal["passed", "failure", "error", "skipped"]
    message: str = ""
    details: str = ""
    seconds: float = 0.0


def check_junit_path(path: str) -> None:
    """Refuses now what would fail after the work, or would replace a file of another kind."""
    from tensorop_cli.store.whole_file import is_stream

    path = os.path.expanduser(path)
    place = path if is_stream(path) else os.path.dirname(os.path.realpath(path))
    if not path or os.path.isdir(path) or not os.access(place, os.W_OK):
        raise InputError(f"--junit: cannot write {path!r}", "Name a file in a folder that exists.")
    if not is_stream(path) and os.path.exists(path) and os.path.getsize(path):
        with open(path, "rb") as file:
            if b"<testsuite" not in file.read(1024):
                raise InputError(f"--junit: {path} exists, and is not JUnit XML", "Name another.")


def write_junit(path: str, suite: str, cases: Iterable[JunitCase]) -> None:
    from xml.etree.ElementTree import Element, SubElement, tostring

    from tensorop_cli.store.whole_file import write_whole_file

    root, counts = Element("testsuites"), Counter[str]()
    element = SubElement(root, "testsuite", name=_text(suite))
    for name, outcome, message, details, seconds in cases:
        counts[outcome] += 1
        named = {"classname": _text(suite), "name": _text(name), "time": f"{seconds:.3f}"}
        case = SubElement(element, "testcase", named)
        if outcome != "passed":
            SubElement(case, outcome, message=_text(message)).text = _text(details)
    totals = {"tests": counts.total(), "failures": counts["failure"], "errors": counts["error"]}
    for name, count in (totals | {"skipped": counts["skipped"]}).items():
        element.set(name, str(count))
    write_whole_file(os.path.expanduser(path), tostring(root, "utf-8", xml_declaration=True))


def _text(text: str) -> str:
    """With the characters that XML cannot hold spelt out."""
    return _NOT_XML.sub(lambda found: ascii(found[0])[1:-1], text)
