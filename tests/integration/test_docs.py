"""The README and the pages under docs/ hold working examples, true signatures and live links."""

import inspect
import re
import sys
from pathlib import Path

import pytest

import cuflash

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


def examples(name):
    """Each block's code, moved down to its line on the page so that a traceback points there."""
    text = PAGES[name].read_text(encoding="utf-8")
    blocks = re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in blocks]


def groups():
    """A block that imports something starts afresh; any other continues the one before it."""
    found = []
    for name in PAGES:
        for number, code in enumerate(examples(name)):
            if number == 0 or code.lstrip().startswith("import "):
                found.append(pytest.param(name, [], id=f"{name}-{number}"))
            found[-1].values[1].append(code)
    return found


@pytest.mark.parametrize(("name", "blocks"), groups())
def test_examples_run(name, blocks, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    for framework in re.findall(r"^import (torch|jax|cupy|flax|transformers)\b", blocks[0], re.MULTILINE):
        pytest.importorskip(framework)
    namespace = {}
    for code in blocks:
        exec(compile(code, PAGES[name], "exec"), namespace)
    assert namespace["cuflash"] is cuflash


def test_the_reference_has_the_real_signature():
    written = re.search(
        r"cuflash\.attention(\(q, k, v, \*.*?\))\n", PAGES["reference.md"].read_text("utf-8"), re.DOTALL
    )
    actual = inspect.signature(cuflash.attention).parameters.values()
    bare = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in actual])
    assert " ".join(written[1].split()).replace('"', "'") == str(bare)


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_to_files(name):
    targets = re.findall(r"\]\(([\w./-]+\.md)(?:#[\w-]+)?\)", PAGES[name].read_text(encoding="utf-8"))
    assert [target for target in targets if not (PAGES[name].parent / target).exists()] == []
