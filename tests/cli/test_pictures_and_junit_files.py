"""`--plot` and `--junit` leave a whole file, or the one that was there."""

import os
import resource
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest

STORED = Path(__file__).parents[1] / "release/207ad46/stored"
OLD = "<testsuites>old</testsuites>"
AUDIT = "audit one-plus.h5 --against reference.h5"
WRITERS = [
    "compare more.npz:softmax more.npz:wrong-axis --force --plot old.svg",
    f"{AUDIT} --force --plot old.svg",
    f"{AUDIT} --junit old.svg",
    "verify rmsnorm kernels.py:one_plus --dtype f32 --width 2 --junit old.svg",
    "batch jobs.txt --dry-run --junit old.svg",
]


@pytest.fixture
def folder(cli, tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    Path("jobs.txt").write_text("norm out.h5:y\n")
    Path("old.svg").write_text(OLD)


def is_untouched():
    return Path("old.svg").read_text() == OLD and not list(Path().glob(".tensorop-tmp*"))


@pytest.mark.parametrize("command", WRITERS)
@pytest.mark.usefixtures("no_bytecode")
def test_a_write_that_fails_keeps_the_old_file(cli, folder, command):
    import matplotlib.font_manager  # noqa: F401 (it may write a cache)

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, before[1]))
    try:
        done = cli(*command.split())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert done.code == 3 and "cannot write old.svg" in done.stderr
    assert is_untouched()


def test_an_interrupted_write_keeps_the_old_file(cli, folder, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        cli(*AUDIT.split(), "--junit", "old.svg")
    assert is_untouched()


def test_a_replaced_file_keeps_its_link_and_its_permissions(cli, folder):
    os.chmod("old.svg", 0o640)
    os.symlink("old.svg", "link.xml")
    assert cli(*AUDIT.split(), "--junit", "link.xml").code == 1
    assert os.path.islink("link.xml") and os.stat("old.svg").st_mode & 0o777 == 0o640
    assert ElementTree.parse("old.svg").find(".//failure") is not None


def test_a_pipe_is_written_to(cli, folder):
    ours, theirs = os.pipe()
    assert cli(*AUDIT.split(), "--junit", f"/dev/fd/{theirs}").code == 1
    os.close(theirs)
    with open(ours, "rb") as pipe:
        assert ElementTree.parse(pipe).find(".//failure") is not None
