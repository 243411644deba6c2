"""The recipe of docs/auditing.md, on a tiny Llama."""

import shutil
from pathlib import Path

import pytest
from small_llama import TOKENS, faults_in, llama

from tensorop_cli.testing import audit

pytest.importorskip("gguf")
if not (QUANTIZE := shutil.which("llama-quantize")):
    pytest.skip("llama.cpp is not on the PATH", allow_module_level=True)
PREFIX = Path(QUANTIZE).resolve().parents[1]
if not (PREFIX / "include/llama.h").exists() or not shutil.which("c++"):
    pytest.skip("llama.cpp's headers or a C++ compiler are missing", allow_module_level=True)

from gguf_models import build_dumper, dump, quantise, write_gguf  # noqa: E402


@pytest.fixture(scope="module")
def dumper(tmp_path_factory):
    return build_dumper(PREFIX, tmp_path_factory.mktemp("dumper") / "llama_dump")


@pytest.mark.parametrize("permutes", [True, False])
@pytest.mark.parametrize("form", ["F16", "Q4_0"])
def test_a_converter_must_permute_q_and_k(tmp_path, dumper, form, permutes):
    path = write_gguf(tmp_path / "F16.gguf", llama(), permutes)
    path = path if form == "F16" else quantise(PREFIX, path, tmp_path / "Q4_0.gguf")
    trace = dump(dumper, path, TOKENS[0].tolist())
    report = audit(trace, llama(), inputs={"input_ids": TOKENS}, weights=path)
    wrong = {f"blk.{number}.attn_output": "wrong-pairing" for number in (0, 1)}
    assert faults_in(report) == ({} if permutes else wrong), report
    assert "unpaired" not in {each["verdict"] for each in report.record["layers"]}
    assert ("which a later layer undoes" in str(report)) == permutes
