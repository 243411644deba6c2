"""`--backend cupy` from file to file."""

import sys
from pathlib import Path

import h5py
import numpy as np
import oracle
import pytest
from standin_device import COMPILE_SECONDS, KERNEL_SECONDS, CUDARuntimeError, Machine

ON_GPU = ("--backend", "cupy")
IN_TILES = ("--memory", "256KiB", "--threads", 3)


def saved(name, *shape, dtype=np.float32):
    values = np.random.default_rng([ord(name[0]), *shape]).normal(1, 2, shape).astype(dtype)
    np.save(f"{name}.npy", values)
    return values


def ran(cli, *argv):
    outcome = cli(*argv, *ON_GPU, "-o", "out.h5", "--force", "--json")
    assert outcome.code == 0, outcome.stderr
    with h5py.File("out.h5") as file:
        return outcome.record, {name: file[name][()] for name in file}


def assert_right(outputs, op, x, **keywords):
    expected = oracle.expect(op, x, **keywords)
    assert outputs.keys() == expected.keys()
    for name, want in expected.items():
        oracle.assert_accurate(outputs[name], want, name)


@pytest.mark.parametrize("kernel", ["cuda", "array"])
@pytest.mark.parametrize("shape", [(90, 200), (1, 4500)], ids=["whole-rows", "split-rows"])
def test_files_stream_with_the_same_bits_at_any_thread_count(cupy, cli, shape, kernel):
    x, dy, weight = saved("x", *shape), saved("dy", *shape), saved("w", shape[1])
    argv = (
        "layernorm-backward",
        "x.npy",
        "--dy",
        "dy.npy",
        "--weight",
        "w.npy",
        "--kernel",
        kernel,
    )
    record, outputs = ran(
        cli, *argv, "--memory", "1MiB" if kernel == "array" else "256KiB", "--threads", 3
    )
    assert_right(outputs, "layernorm_backward", x, dy=dy, weight=weight)
    assert (record["backend"], record["kernel"]) == ("cupy", kernel)
    assert record["plans"][0]["tiles"] > 3 and record["plans"][0]["workers"] == 3
    assert record["timing"]["transfer_s"] > 0 and record["timing"]["compute_s"] > 0
    _, alone = ran(
        cli, *argv, "--memory", "1MiB" if kernel == "array" else "256KiB", "--threads", 1
    )
    assert all(alone[name].tobytes() == values.tobytes() for name, values in outputs.items())


def test_chain_of_layout_ops_and_a_norm(cupy, cli):
    x = saved("x", 6, 5, 8)
    steps = ("permute --dims 2,0,1", "reshape --to 40,6", "norm --p 3")
    _, outputs = ran(cli, "chain", "x.npy", *steps)
    assert_right(outputs, "norm", x.transpose(2, 0, 1).reshape(40, 6), p=3)


@pytest.mark.parametrize("dtype", ["float16", "float32", "int64", "bool", "complex64"])
def test_layout_ops_keep_every_bit(cupy, cli, dtype):
    bits = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 256, (9, 64), np.uint8)
    np.save("x.npy", x := bits.view(dtype))
    _, outputs = ran(cli, "permute", "x.npy", "--dims", "1,0")
    assert outputs["y"].tobytes() == x.T.tobytes()


def test_extreme_float64_goes_to_the_array_kernel_and_says_so(cupy, cli):
    np.save("x.npy", x := saved("x", 3, 40, dtype=np.float64) * 1e300)
    record, outputs = ran(cli, "layernorm", "x.npy")
    assert_right(outputs, "layernorm", x)
    assert record["kernel"] == "array"


def test_repeat_holds_the_data_on_the_gpu(cupy, cli):
    x = saved("x", 50, 64)
    record, outputs = ran(cli, "rmsnorm", "x.npy", "--repeat", 3)
    assert_right(outputs, "rmsnorm", x)
    timing = record["timing"]
    assert timing["repeat"]["runs"] == 3 and timing["compute_s"] == timing["repeat"]["median_s"] > 0
    assert timing["transfer_s"] > 0


def test_file_larger_than_the_gpu_streams_through_pinned_buffers(standin, cli):
    x = saved("x", 200, 256)
    Machine.memory_bytes = x.nbytes // 4
    _, outputs = ran(cli, "layernorm", "x.npy", *IN_TILES)
    assert_right(outputs, "layernorm", x)
    kinds = {each.kind for each in Machine.log}
    assert "pinned upload" in kinds and "upload" not in kinds
    assert not {each.stream for each in Machine.log} & set(Machine.null_streams)

    outcome = cli("layernorm", "x.npy", *ON_GPU, "--repeat", 2)
    assert outcome.code == 3 and "does not fit in the free memory of GPU 0" in outcome.stderr


def test_workers_have_a_stream_each_and_the_next_job_reuses_them(standin, cli, monkeypatch):
    saved("x", 200, 256)
    made, stream = [], standin.cuda.Stream
    monkeypatch.setattr(standin.cuda, "Stream", lambda: made.append(stream()) or made[-1])
    for _ in range(2):
        ran(cli, "layernorm", "x.npy", *IN_TILES)
        assert len(made) == 3


@pytest.mark.parametrize("flags", [(), ("--kernel", "array"), ("--repeat", 2)], ids=str)
def test_kernel_time_leaves_out_compilation(standin, cli, flags):
    saved("x", 4, 32)
    record, _ = ran(cli, "norm", "x.npy", "--p", 2.5, *flags)
    assert KERNEL_SECONDS <= record["timing"]["compute_s"] < COMPILE_SECONDS
    assert record["timing"]["transfer_s"] < KERNEL_SECONDS


def test_kernel_time_is_the_sum_over_workers_that_share_the_gpu(standin, cli):
    saved("x", 200, 256)
    record, _ = ran(cli, "rmsnorm", "x.npy", *IN_TILES)
    tiles = record["plans"][0]["tiles"]
    assert record["timing"]["compute_s"] == pytest.approx(tiles * KERNEL_SECONDS)
    report = cli("rmsnorm", "x.npy", *ON_GPU).stdout
    assert "transfer" in report and "cupy, kernel cuda" in report


def test_device_picks_the_gpu_in_every_worker(standin, cli):
    x = saved("x", 200, 256)
    _, outputs = ran(cli, "layernorm", "x.npy", "--device", 1, *IN_TILES)
    assert_right(outputs, "layernorm", x)
    assert {each.device for each in Machine.log} == {1}


def failing(error):
    def fail(*arguments, **keywords):
        raise error

    return fail


def no_driver(cupy, version):
    cupy.cuda.runtime.getDeviceCount = failing(CUDARuntimeError(35))
    cupy.cuda.runtime.driverGetVersion = lambda: version


BROKEN = {
    "CuPy is not installed": lambda cupy: sys.modules.update(cupy=None),
    "CuPy 13.6.0 is older than 14": lambda cupy: setattr(cupy, "__version__", "13.6.0"),
    "no NVIDIA driver is installed": lambda cupy: no_driver(cupy, 0),
    "runs CUDA 11.8, which is too old": lambda cupy: no_driver(cupy, 11080),
    "finds no GPU": lambda cupy: setattr(
        cupy.cuda.runtime, "getDeviceCount", failing(CUDARuntimeError(100))
    ),
    "there is no GPU 1": lambda cupy: setattr(cupy.cuda.runtime, "getDeviceCount", lambda: 1),
    "cannot find NVRTC": lambda cupy: setattr(
        cupy.cuda.nvrtc, "getVersion", failing(RuntimeError())
    ),
    "GPU 1 is out of memory": lambda cupy: setattr(Machine, "memory_bytes", 16),
    "GPU 1 failed": lambda cupy: setattr(cupy, "RawKernel", failing(CUDARuntimeError(700))),
}


@pytest.mark.parametrize("message", BROKEN)
def test_what_is_missing_is_named_and_nothing_is_written(standin, cli, message):
    saved("x", 2, 8)
    BROKEN[message](standin)
    outcome = cli("layernorm", "x.npy", *ON_GPU, "--device", 1, "-o", "y.npy", "--json")
    assert outcome.code == 3
    assert message in outcome.record["error"]["message"] and outcome.record["error"]["hint"]
    assert [path.name for path in Path().iterdir()] == ["x.npy"]


def test_a_cpu_kernel_is_refused(cli):
    saved("x", 2, 8)
    outcome = cli("layernorm", "x.npy", *ON_GPU, "--kernel", "avx2")
    assert outcome.code == 2 and "auto, cuda or array" in outcome.stderr


def test_tiles_run_on_the_gpus_of_a_cluster(standin, cli):
    distributed = pytest.importorskip("distributed")
    x = saved("x", 200, 256)
    with distributed.LocalCluster(
        n_workers=1, processes=False, protocol="tcp", host="127.0.0.1", dashboard_address=None
    ) as cluster:
        _, outputs = ran(cli, "layernorm", "x.npy", "--scheduler", cluster.scheduler_address)
    assert_right(outputs, "layernorm", x)
    assert "normalise_rows_f32" in {each.kind for each in Machine.log}
