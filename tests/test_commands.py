"""`python -m cuflash`."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import cuflash
from cuflash import _gpu
from cuflash._commands import info, main, measure

CPU_DEMO = ["demo", "--backend", "cpu", "--length", "300"]


def run_without(modules, *arguments):
    """The command, in a process that cannot import `modules`."""
    code = f"import runpy, sys\nsys.modules.update(dict.fromkeys({modules}))\n"
    code += "runpy.run_module('cuflash', run_name='__main__')"
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parent.parent)


def table(output):
    """Milliseconds, MiB and error, by label."""
    rows = re.findall(r"^(.+?) +(\S+) ms +(\S+) MiB +(\S+)$", output, re.MULTILINE)
    return {label: tuple(map(float, figures)) for label, *figures in rows}


def fail(*arguments):
    raise cuflash.BackendError("something is missing")


def test_demo_needs_only_numpy():
    result = run_without(["cupy", "cuda", "torch", "jax"], "demo", "--length", "300")
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.search(r"^backend +cpu$", result.stdout, re.MULTILINE)
    assert "pip install" in result.stdout
    rows = table(result.stdout)
    assert list(rows) == ["cuflash", "standard attention, NumPy on the CPU"]
    assert all(0 < error < 1e-5 for _, _, error in rows.values())
    assert rows["standard attention, NumPy on the CPU"][1] >= 8 * 300 * 300 * 4 / 2**20


@pytest.mark.parametrize(("where", "factor"), [(np.s_[...], 1.001), (np.s_[0, 5, -1], 0), (np.s_[0, 3, 1, 7], np.nan)])
def test_demo_fails_on_a_wrong_result(monkeypatch, capsys, where, factor):
    def spoiled(*arrays, attention=cuflash.attention, **options):
        out = attention(*arrays, **options)
        out[where] *= factor
        return out

    assert main(CPU_DEMO) == 0
    monkeypatch.setattr(cuflash, "attention", spoiled)
    assert main(CPU_DEMO) == 1
    assert "WRONG" in capsys.readouterr().out


def test_demo_does_not_replace_a_named_backend():
    result = run_without(["cupy"], "demo", "--backend", "portable")
    assert result.returncode == 1
    assert "pip install" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("arguments", [[], ["demo", "--length", "0"], ["demo", "--length", "-4"], ["dance"]])
def test_bad_arguments_print_the_usage(capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert "usage: python -m cuflash" in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("broken", "expected"), [([], ""), (["torch"], ""), (["torch", "cupy"], "NumPy on the CPU")], ids=str
)
def test_demo_on_the_gpu(monkeypatch, capsys, broken, expected):
    for name in broken:
        monkeypatch.setattr(measure, f"standard_in_{name}", fail)
    status = main(["demo", "--length", "512"])
    output = capsys.readouterr().out
    assert status == 0, output
    assert re.search(r"^backend +(hopper|portable), on ", output, re.MULTILINE), output
    (_, ours), (label, standard) = table(output).items()
    assert label.endswith(expected), output
    assert ours[1] < standard[1], output
    assert standard[2] < 1e-2, output


def test_info_reports_what_is_installed(monkeypatch, capsys, tmp_path):
    cupy = pytest.importorskip("cupy")
    monkeypatch.setenv("CUFLASH_CACHE_DIR", str(tmp_path))
    assert main(["info"]) == 0
    output = capsys.readouterr().out
    facts = {line[:15].strip(): line[15:] for line in output.splitlines()}
    assert facts["cuflash"] == cuflash.__version__
    assert facts["CuPy"] == cupy.__version__
    assert re.fullmatch(r"1\d\.\d+", facts["NVRTC"])
    assert re.match(r"1\d\.\d+", facts["cuda-bindings"])
    assert facts["kernel cache"] == str(tmp_path)
    assert ("The GPU is ready." in output) == _gpu.usable()
    assert not _gpu.usable() or f"(sm_{_gpu.device(0).architecture})" in facts["GPU"]


def test_info_names_what_is_missing():
    result = run_without(["cupy", "cuda"], "info")
    assert result.returncode == 0, result.stderr
    for name in ("CuPy", "NVRTC", "cuda-bindings"):
        assert re.search(rf"^{name} +not found$", result.stdout, re.MULTILINE)
    assert "pip install" in result.stdout


@pytest.mark.parametrize(
    ("cuda", "ending"),
    [((11, 8), "CUDA 12 or newer."), ((12, 4), '".[cuda12]"'), ((13, 0), '".[cuda13]"'), ((14, 1), '".[cuda13]"')],
)
def test_advice_follows_the_driver(monkeypatch, cuda, ending):
    monkeypatch.setattr(_gpu, "device", fail)
    assert info.advice(info.Driver(cuda, ["a card"])).endswith(ending)
