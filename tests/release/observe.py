"""What a user sees of tensorop, as plain data, without what differs between runs or machines."""

import contextlib
import importlib
import inspect
import io
import json
import os
import re
import runpy
import shlex
import shutil
import sqlite3
import tempfile
from pathlib import Path
from unittest import mock

import h5py
import hdf5plugin  # noqa: F401 (lets h5py read zstd)
import ml_dtypes
import numpy as np
import safetensors.numpy
import zarr

HERE = Path(__file__).parent
RELEASES = [HERE / "8524380", HERE / "207ad46"]
"""Oldest first. Each has the cases of what that commit added, and the files that it wrote."""
LAYOUT_FIELDS = ("ref", "dtype", "shape", "strides", "offset", "contiguous", "bytes", "view")
TEXT_MASKS = {
    r" +<?[\d.,]+ (ms|s)\b": " TIME",
    r" +<?[\d.,]+ GB/s": "",
    r"Use auto, [\w, ]*array": "Use KERNELS",
    r"kernel \w+, \d+ workers?": "kernel KERNEL",
}


def lines_of(path):
    return [line for line in path.read_text().splitlines() if line.strip() and line[0] != "#"]


def cases(release):
    """The name of everything that is recorded."""
    return [case for line in lines_of(release / "commands.txt") for case in _choices(line)]


def _choices(line):
    found = re.search(r"\{((?:[^{}]|\{[^{}|]*\})*\|(?:[^{}]|\{[^{}|]*\})*)\}", line)
    if not found:
        return [line.strip()]
    before, after = line[: found.start()], line[found.end() :]
    return [case for choice in found[1].split("|") for case in _choices(before + choice + after)]


def observe(release, case):
    if case == "import *":
        return _public_names()
    if case.endswith("()"):
        return _function(case.removesuffix("()"))
    with fresh_folder(release):
        if case.startswith("testing."):
            return _testing(case.removeprefix("testing."))
        before = _stamps()
        for command in case.split(" ; "):
            seen = run(command)
        changed = [name for name, stamp in _stamps().items() if before.get(name) != stamp]
        seen["files"] = {name: _file(Path(name)) for name in changed}
    if case.endswith("--help"):
        flags = re.findall(r"(?<![\w-])--?[a-z][\w-]*", seen["report"])
        seen["flags"] = sorted(set(flags))
    return seen


@contextlib.contextmanager
def fresh_folder(release):
    """With the stored files of that release, over those of the earlier ones."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for each in RELEASES[: RELEASES.index(release) + 1]:
            shutil.copytree(each / "stored", folder, dirs_exist_ok=True)
        yield


def run(command):
    """The exit code, JSON records, report and messages of one command, run in this process."""
    from tensorop_cli.cli.main import run as run_tensorop

    command, _, piped = command.partition(" <<< ")
    words = shlex.split(command)
    if words[0] == "rm":
        return os.remove(words[1])
    stdin, out, err = (
        io.TextIOWrapper(io.BytesIO(content), encoding="utf-8", write_through=True)
        for content in (Path(piped).read_bytes() if piped else b"", b"", b"")
    )
    with (
        mock.patch.multiple("sys", stdin=stdin, stdout=out, stderr=err),
        mock.patch.dict(os.environ, COLUMNS="80"),
    ):
        seen = {"exit": run_tensorop(words)}
    for name, content in ("report", out.buffer.getvalue()), ("stderr", err.buffer.getvalue()):
        if content.startswith(b"\x93NUMPY"):
            seen["piped"] = _tensor(np.load(io.BytesIO(content)))
            continue
        text = content.decode().replace(os.getcwd(), "FOLDER")
        for pattern, mask in TEXT_MASKS.items():
            text = re.sub(pattern, mask, text)
        lines = text.splitlines()
        records = [json.loads(line, object_hook=_fields) for line in lines if line[:2] == '{"']
        seen |= {f"records on {'stdout' if name == 'report' else name}": records} if records else {}
        seen[name] = "\n".join(line for line in lines if line[:2] != '{"')
    return seen


def _fields(fields):
    """One object of a JSON record, masked and shortened."""
    if all(name in fields for name in LAYOUT_FIELDS):
        fields["layout"] = " ".join(str(fields.pop(name)) for name in LAYOUT_FIELDS)
    for name, value in fields.items():
        if name == "timing":
            fields[name] = sorted([*value, *value.get("repeat", ())])
        elif name in ("kernel", "workers") and value not in (None, "array"):
            fields[name] = type(value).__name__
        elif name == "kernels":
            fields[name] = [each for each in value if each["default"] or each["kernel"] == "array"]
        elif name == "test" and value:
            fields[name] = sorted(value)
        elif name in ("gpus", "seconds"):
            fields[name] = type(value).__name__
        elif name == "counts":
            fields[name] = str(value).replace(" ", "")
        elif isinstance(value, float):
            fields[name] = _short(value)
    return fields


def _short(number):
    return float(f"{number:.8g}")


def _stamps():
    """Hidden files are left out: the journal has a test of its own."""
    return {
        path.name: [each.stat().st_mtime_ns for each in (path, *path.rglob("*"))]
        for path in sorted(Path().iterdir())
        if path.name[0] not in "._"
    }


def _file(path):
    """A written file, as other libraries read it."""
    match path.suffix:
        case ".npy":
            return _tensor(np.load(path))
        case ".npz":
            with np.load(path) as file:
                return {key: _tensor(file[key]) for key in file}
        case ".safetensors":
            return {key: _tensor(each) for key, each in safetensors.numpy.load_file(path).items()}
        case ".zarr":
            return _container(dict(zarr.open_group(path, mode="r").members()))
        case ".h5" | ".nc":
            with h5py.File(path) as file:
                keys = []
                file.visit(keys.append)
                return _container({k: file[k] for k in keys if isinstance(file[k], h5py.Dataset)})
        case ".bin" | ".raw":
            return _tensor(np.fromfile(path, np.uint16))
    return "written"


def _container(arrays):
    """Attributes are shown only where they differ from those of the array before."""
    found, previous = {}, None
    for key in sorted(arrays):
        attributes = _attributes(arrays[key])
        found[key] = _tensor(arrays[key][...]) + [attributes] * (attributes != previous)
        previous = attributes
    return found


def _attributes(stored):
    found = dict(stored.attrs)
    if compression := getattr(stored, "compression", None):
        found["compression"] = compression
    if isinstance(stored, h5py.Dataset) and "tensorop_params" in found:
        found["tensorop_params"] = json.loads(found["tensorop_params"])
    return found | ({"tensorop_version": "V"} if "tensorop_version" in found else {})


def _tensor(array):
    """Its type, then its positive and its negative values summed with a weight for each place."""
    kind = f"{array.dtype}{list(array.shape)}".replace(" ", "")
    values = array.view(ml_dtypes.bfloat16) if array.dtype.kind == "V" else array
    values = (values.real + 2 * values.imag if values.dtype.kind == "c" else values).ravel()
    values = np.nan_to_num(values.astype(float), nan=1e3, posinf=2e3, neginf=-3e3)
    weighted = values * np.sqrt(np.arange(1, values.size + 1))
    return [kind, _short(weighted[values > 0].sum()), _short(weighted[values < 0].sum())]


def _public_names():
    names = {}
    exec("from tensorop_cli import *", names)
    del names["__builtins__"]
    return {name: _public_object(each) for name, each in names.items()}


def _public_object(found):
    if not isinstance(found, type):
        return "function" if callable(found) else type(found).__name__
    if issubclass(found, tuple):
        return list(found._fields)
    error = found("message", "hint")
    bases = sorted(base.__name__ for base in found.__mro__)
    return [error.message, error.hint, getattr(error, "exit_code", None), {"bases": bases}]


def _function(name):
    import tensorop_cli

    function = getattr(tensorop_cli, name)
    seen = {"parameters": (parameters := _parameters(function))}
    with np.load(RELEASES[0] / "stored/in.npz") as file:
        inputs = dict(file)
    needed = {"broadcast": {"to": (3, 2, 4, 6)}, "reshape": {"to": (-1, 6)}}
    needed = (needed | {"permute": {"dims": (2, 0, 1)}}).get(name, {})
    needed |= {"dy": inputs["dy"]} if "dy" in parameters else {}
    calls = {
        "plain": (inputs["f32"], {}),
        "bfloat16": (inputs["bf16"].view(ml_dtypes.bfloat16), {"threads": 1, "memory": "1MiB"}),
        "list": (inputs["i32"].tolist(), {"out_dtype": np.float16, "kernel": "array"}),
        "torch": (inputs["f16"], {"like": "torch"}),
        "bad": (inputs["f32"], {"like": "none"}),
    }
    if "weight" in parameters:
        weight = inputs["w" if name.startswith(("layer", "rms")) else "c"]
        calls["weight"] = (inputs["f64"], {"weight": weight})
    for call, (x, keywords) in calls.items():
        try:
            seen[call] = _returned(function(x, **needed, **keywords), x)
        except tensorop_cli.TensorOpError as error:
            seen[call] = [type(error).__name__, error.message, error.hint]
    return seen


def _parameters(function):
    parameters = inspect.signature(function).parameters
    return {name: f"{each.kind.name} {each.default!r}" for name, each in parameters.items()}


def _testing(expression):
    """The signature of a name in tensorop_cli.testing, or the report that a call gives."""
    names = runpy.run_path("kernels.py") | vars(importlib.import_module("tensorop_cli.testing"))
    with np.load("dumps.npz") as file:
        try:
            found = eval(expression, names | {"dumps": dict(file)})
        except AssertionError as error:
            return {"raises": "AssertionError", "match": error.report.match}
    if inspect.isfunction(found):
        return {"parameters": _parameters(found)}
    if found is None:
        return None
    return {
        "match": [found.match, bool(found)],
        "cause": [[each.id, each.stage] for each in found.causes[:1]],
        "record": json.loads(json.dumps(found.record), object_hook=_fields),
    }


def _returned(result, x):
    if isinstance(result, tuple):
        return [type(result).__name__, *(_returned(each, x) for each in result)]
    if result is None:
        return None
    return [*_tensor(result), np.shares_memory(result, x), result.flags.writeable]


def journal_stamps():
    """What a journal holds that is particular to this folder, by a name that is not."""
    found = {"<folder>": os.getcwd()}
    for path in Path().glob("*.*"):
        status = path.stat()
        found[f"<{path}>"] = f"{status.st_ino:x}-{status.st_size:x}-{status.st_mtime_ns:x}"
    return found


def read_journal(path):
    """The journal as SQL, with names in place of its stamps."""
    with contextlib.closing(sqlite3.connect(path)) as database:
        (owner,) = database.execute("PRAGMA application_id").fetchone()
        script = "\n".join([f"PRAGMA application_id = {owner};", *database.iterdump()])
    script = re.sub(
        r"X'(\w*)'", lambda blob: f"CAST('{bytes.fromhex(blob[1]).decode()}' AS BLOB)", script
    )
    for name, stamp in journal_stamps().items():
        script = script.replace(stamp, name)
    return script + "\n"


def write_journal(path, script):
    for name, stamp in journal_stamps().items():
        script = script.replace(name, stamp)
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.executescript(script)
