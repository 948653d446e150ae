"""The calls of `make sanitize` reach every kernel."""

import re

import offline
import pytest
import sanitize
from support.dry_run import IdleDevice


@pytest.mark.parametrize("architecture", [90, 80])
def test_every_kernel_is_launched(architecture):
    assert "launched all" in sanitize.Watched(IdleDevice(architecture), sanitize.run_nothing).run_all(checked=False)


def test_a_kernel_that_is_left_out_is_named(monkeypatch):
    monkeypatch.setattr(sanitize, "MERGES", [])
    with pytest.raises(AssertionError, match=r"never launched: \['merge'\]"):
        sanitize.Watched(IdleDevice(), sanitize.run_nothing).run_all(checked=False)


@pytest.mark.parametrize("tool", sanitize.REWRITES)
def test_every_rewrite_finds_its_place(tool):
    (program,) = offline.programs(offline.decode_problem(64, tokens=300, page_size=1))
    assert all(re.search(pattern, program.source()) for pattern in sanitize.REWRITES[tool])
