"""Device selection when a GPU is visible but torch cannot compute on it."""

import json
import os
import sys
from pathlib import Path

import psutil
import pytest
import torch

from app.local_service import run_local_service
from benchmarks import gpu
from seqaudit.core.errors import InputError
from seqaudit.data.synthetic import write_synthetic_log
from seqaudit.models.devices import disable_jit_kernels
from tests.service.support import find_worker
from workers.pool import find_gpus

ROOT = Path(__file__).parents[2]


@pytest.fixture
def unusable_gpu(tmp_path, monkeypatch):
    """In child processes, torch counts one GPU, as it does through NVML, and then fails to initialize CUDA."""
    if not torch.backends.cuda.is_built():
        pytest.skip("requires the CUDA build of torch")
    (tmp_path / "sitecustomize.py").write_text("import torch\ntorch.cuda.device_count = lambda: 1\n")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), str(ROOT)]))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def test_auto_excludes_unusable_gpu_and_logs_the_cause(unusable_gpu, capfd):
    assert find_gpus("auto") == []
    [line] = capfd.readouterr().err.splitlines()
    assert json.loads(line)["message"].startswith("Using the CPU, because cuda:0 is unusable with torch")


def test_requesting_unusable_gpu_raises_with_the_cause(unusable_gpu):
    with pytest.raises(InputError, match=r"cuda:0 is unusable with torch .*(driver|GPU)"):
        find_gpus("cuda")


@pytest.mark.skipif(not hasattr(torch.backends, "python_native"), reason="this torch has no Triton overrides")
def test_outer_products_require_no_compiler():
    disable_jit_kernels()
    assert torch.backends.python_native.is_operation_disabled("bmm")


def test_no_process_that_forks_has_imported_polars(tmp_path):
    write_synthetic_log(tmp_path / "log.csv", user_count=50, item_count=50)
    with (
        (tmp_path / "service.log").open("w") as log,
        run_local_service(tmp_path / "data", log=log, device="auto", threads="") as service,
    ):
        service.wait_until_ready()
        service.upload("/datasets", "data", tmp_path / "log.csv")
        upload_worker = find_worker(service.process, "uploads")
        for process in upload_worker, psutil.Process(upload_worker.ppid()):
            assert not [mapping.path for mapping in process.memory_maps() if "_polars_runtime" in mapping.path]
        assert upload_worker.parent().num_threads() == 1
    assert (tmp_path / "service.log").read_text() == ""


@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning", "error::FutureWarning")
def test_the_gpu_benchmark_runs_on_the_cpu(monkeypatch, capfd, caplog):
    class SmallBenchmark(gpu.Benchmark):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.fields["audit"] |= {"users": 10, "targets": 1}
            self.fields["harden"] |= {"targets": 1, "comparison_users": 0}  # tests/training covers the comparison
            self.fields["extract"] |= {"transfer_users": 5, "targets": 1}

    monkeypatch.setattr(gpu, "Benchmark", SmallBenchmark)
    monkeypatch.setattr(sys, "argv", ["gpu.py", "--device", "cpu", "--arch", "sasrec", "--users", "40"])
    exit_code, (stdout, stderr) = gpu.main(), capfd.readouterr()
    assert (exit_code, stdout.splitlines()[-1], stderr, caplog.text) == (0, "0 failed", "", "")
