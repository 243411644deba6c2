"""The manual's examples print what it shows, and the files that it cites exist.

In a `console` block, the lines after a command are its output, and `# exit N` is its exit code. A
`python` block with an import is run as example.py, and a `text` block straight after it is its
output. In both, `...` stands for anything, and times and white space are not compared.
"""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path, PurePath

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = (".ci", "benchmarks", "docs", "examples", "samples", "tensorop_cli", "tests")
PATHS = [*ROOT.glob("*"), *(path for name in FOLDERS for path in (ROOT / name).rglob("*"))]
PAGES = sorted(path for path in PATHS if path.suffix == ".md")
SOURCE_SUFFIXES = "py|pyi|h|cpp|cu|cuh|sh|md|toml|txt|csv"

_COMMAND = r"^\$ ([^\n]*<<'(\w+)'\n.*?^\2$|(?:[^\n]*\\\n)*[^\n]*)\n(.*?)(?=^\$ |\Z)"
_EXAMPLE = r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?"


def name_of(page):
    return str(page.relative_to(ROOT))


def found_in(text, pattern):
    return re.findall(pattern, text, re.MULTILINE | re.DOTALL)


def commands(page):
    session = "".join(found_in(page.read_text(), r"^```console\n(.*?)^```"))
    return [(command, shown) for command, _, shown in found_in(session, _COMMAND)]


def is_shown(printed, shown):
    def plain(text):
        return " ".join(re.sub(r"\b[\d.,]+ m?s\b", "TIME", text).split())

    parts = (re.escape(plain(part)) for part in shown.split("..."))
    return re.fullmatch(".*".join(parts), plain(printed)) is not None


def run(command, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return subprocess.run(
        ["bash", "-o", "pipefail", "-c", command],
        cwd=folder,
        env=os.environ | {"PATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=120,
    )


def missing_files(text):
    """A file may be cited by its whole path anywhere, or by the end of it in backticks."""
    whole = re.findall(rf"(?<![\w/])(?:{'|'.join(map(re.escape, FOLDERS))})/[\w./*-]*\w", text)
    ends = re.findall(rf"`([\w./*-]+(?:/|\.(?:{SOURCE_SUFFIXES})))`", text)
    return [each for each in whole if not any(ROOT.glob(each))] + [
        each for each in ends if not any(PurePath.match(path, each) for path in PATHS)
    ]


@pytest.fixture
def clone(tmp_path):
    shutil.copytree(ROOT / "samples", tmp_path / "samples")
    return tmp_path


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=name_of)
def test_commands_do_as_shown(page, clone):
    for command, shown in commands(page):
        if re.search(r"\bjq\b", command) and not shutil.which("jq"):
            continue
        stated = re.search(r"# exit (\d+)$", command)
        done = run(command, clone)
        assert done.returncode == (int(stated[1]) if stated else 0), f"{command}\n{done.stdout}"
        assert is_shown(done.stdout, shown), f"{command}\n{done.stdout}"


def test_the_command_after_the_install_runs(clone):
    (command,) = found_in((ROOT / "README.md").read_text(), r"pip install \. && ([^\n]*)")
    assert "wrote    out.h5:y" in run(command, clone).stdout


@pytest.mark.parametrize(
    ("code", "shown"),
    [
        pytest.param(code, shown, id=f"{name_of(page)} {number}")
        for page in PAGES
        for number, (code, shown) in enumerate(found_in(page.read_text(), _EXAMPLE), 1)
        if "import " in code
    ],
)
def test_examples_print_what_is_shown(tmp_path, monkeypatch, capsys, code, shown):
    for library in ("transformers", "torch"):
        if re.search(rf"^(import|from) {library}\b", code, re.MULTILINE):
            pytest.importorskip(library)
    if "import torch" in code:
        sys.modules["torch"].manual_seed(0)
    monkeypatch.chdir(tmp_path)
    (example := tmp_path / "example.py").write_text(code)
    try:
        runpy.run_path(str(example))
    except AssertionError as error:
        print(f"AssertionError: {error}")
    printed = capsys.readouterr().out
    assert is_shown(printed, shown), printed


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_and_cited_files_exist(page):
    text = page.read_text()
    assert missing_files(text) == []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]+))?\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_pages_that_the_code_cites_exist():
    sources = (ROOT / "tensorop_cli").rglob("*.py")
    cited = {name for path in sources for name in re.findall(r"[\w/]+\.md\b", path.read_text())}
    assert cited
    assert [name for name in cited if not any(page.match(name) for page in PAGES)] == []


def test_these_checks_can_fail():
    printed = "3 jobs in 1.5 s: 3 ok\nwrote  y.npy\n"
    assert is_shown(printed, "3 jobs in 94.1 ms: 3 ok\n...")
    for shown in ("", "3 jobs in 1.5 s: 3 ok", "... 2 ok ...", "... y.npy ... jobs ..."):
        assert not is_shown(printed, shown)
    absent = ["benchmarks/absent.py", "kernels/rounding.py", "absent/"]
    text = "python {} and `{}` in `{}`, by `core/dtypes.py`".format(*absent)
    assert missing_files(text) == absent
