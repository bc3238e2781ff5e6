"""The Python examples of the manual run, and their assertions hold.

A page's first block is its set-up. Each `##` section runs after that, in a namespace of its own.
"""

import ast
import os
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from processes import CPU, run_ranks

ROOT = Path(__file__).parent.parent
PAGES = [
    "docs/api.md",
    "docs/checkpoints.md",
    "docs/entry_points.md",
    "docs/migration.md",
    "docs/routing.md",
]
ON_TWO_RANKS = ["docs/groups.md", "docs/transformers.md"]
HUB_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PARTS = re.compile(r"^## (?P<title>.*)$|^```python\n(?P<code>(?s:.*?))^```$", re.MULTILINE)


def examples(text):
    """Each section's blocks, set-up first, numbered by the page's lines for tracebacks."""
    title, setup, sections = "", None, {}
    for part in PARTS.finditer(text):
        if part["code"] is None:
            title = part["title"]
            continue
        block = ast.increment_lineno(ast.parse(part["code"]), text.count("\n", 0, part.start()) + 1)
        if setup is None:
            setup = block
        else:
            sections.setdefault(title, [setup]).append(block)
    return sections


def run(blocks, path):
    namespace = {}
    quickly = torch.compiler.set_stance(force_backend="eager")  # it traces, and builds no C++
    try:
        with torch.random.fork_rng(devices=[]), quickly:
            torch.manual_seed(0)
            for block in blocks:
                exec(compile(block, path, "exec"), namespace)
    finally:
        if "group" in namespace:
            namespace["group"].close()


SECTIONS = {
    page: examples((ROOT / page).read_text(encoding="utf-8")) for page in PAGES + ON_TWO_RANKS
}


def save_granite(folder):
    """A folder of that name goes before the hub."""
    sizes = {"num_hidden_layers": 6, "num_local_experts": 32, "num_experts_per_tok": 8}
    pytest.importorskip("tiny_models").save("granitemoe", folder / HUB_MODEL, **sizes)


@pytest.mark.parametrize(("page", "title"), [(p, title) for p in PAGES for title in SECTIONS[p]])
def test_examples(page, title, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_INTERPRET", "0")  # a reader's CPU tensors take the torch back end
    blocks = SECTIONS[page][title]
    assert any(isinstance(node, ast.Assert) for block in blocks[1:] for node in ast.walk(block))
    if HUB_MODEL in ast.unparse(blocks[0]):
        save_granite(tmp_path)
        monkeypatch.chdir(tmp_path)
    try:
        run(blocks, ROOT / page)
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def _every_section(setup, rank, size, page, folder):
    os.chdir(folder)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))  # as torchrun
    for blocks in SECTIONS[page].values():
        run(blocks, ROOT / page)


@pytest.mark.parametrize("page", ON_TWO_RANKS)
@pytest.mark.skipif(torch.cuda.is_available(), reason="they would want a GPU for each rank")
def test_examples_on_two_ranks(page, tmp_path):
    pytest.importorskip("transformers.distributed.expert_parallel")
    from test_integration_transformers import save_tokenizer
    from tiny_models import save

    save_granite(tmp_path)
    save("qwen3_moe", qwen := tmp_path / "Qwen" / "Qwen3-30B-A3B")
    save_tokenizer(qwen)
    run_ranks(2, *CPU.values, _every_section, page, tmp_path)


@pytest.mark.parametrize("page", SECTIONS)
def test_no_block_is_missed(page):
    found = 1 + sum(len(blocks) - 1 for blocks in SECTIONS[page].values())
    assert found == (ROOT / page).read_text(encoding="utf-8").count("```py") > 1


def test_a_wrong_example_fails_at_its_line():
    text = "```python\nn = 1\n```\n## Wrong\n```python\nn += 1\nassert n == 1\n```\n"
    with pytest.raises(AssertionError) as failure:
        run(examples(text)["Wrong"], "page.md")
    assert failure.traceback[-1].lineno + 1 == 7
