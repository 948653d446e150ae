"""The `gpu` marker, the `backend` fixture and the Hypothesis profiles (`--hypothesis-profile long`)."""

import collections
import gc
import os

# JAX would otherwise take most of the card, and parallel workers would each start a thread per core.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")  # for the tests of sharding
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
from hypothesis import HealthCheck, Phase, settings
from support import backends, strategies

from cuflash import _gpu

_SEEDED = settings(
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    report_multiple_bugs=False,
    phases=[Phase.explicit, Phase.generate],  # shrinking one failure of a kernel can take longer than the whole suite
)
settings.register_profile("quick", _SEEDED, max_examples=20)
settings.register_profile("long", _SEEDED, max_examples=250)
settings.load_profile("quick")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU, and is skipped without one")


def pytest_report_header():
    names = ", ".join(one.name for one in backends.available())
    return f"backends: {names}" + ("" if "portable" in names else " (no kernel is run: that needs a GPU, or g++)")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    strategies.examples_run.clear()
    try:
        return (yield)
    finally:
        if strategies.examples_run:
            item.user_properties.append(("examples", dict(strategies.examples_run)))


def pytest_terminal_summary(terminalreporter):
    examples = collections.Counter()
    for report in terminalreporter.getreports("passed") + terminalreporter.getreports("failed"):
        examples.update(dict(getattr(report, "user_properties", ())).get("examples", {}))
    if examples:
        shares = ", ".join(f"{name} {count}" for name, count in sorted(examples.items()))
        terminalreporter.write_line(f"{examples.total()} drawn examples ran: {shares}")


@pytest.fixture(
    params=[pytest.param(one, marks=[pytest.mark.gpu] * one.on_gpu, id=one.name) for one in backends.available()]
)
def backend(request):
    """Each backend of this machine. A test with a `variant` parameter gets only those that run it."""
    return request.param


def pytest_make_parametrize_id(val, argname):
    return str(val) if argname == "variant" else None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    def parameters_of(item):
        return item.callspec.params if hasattr(item, "callspec") else {}

    def applies(item):
        chosen = parameters_of(item).get("backend")
        return not isinstance(chosen, backends.Backend) or chosen.runs(parameters_of(item).get("variant"))

    def variant_first(item):
        """So that the backends of a test can share a variant's reference while it is at hand."""
        return places.setdefault((item.path, item.originalname, parameters_of(item).get("variant")), len(places))

    places = {}
    items[:] = sorted(filter(applies, items), key=variant_first)
    gc.freeze()  # Or every full collection would go through all of torch, JAX and transformers.
    if not _gpu.usable():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))
