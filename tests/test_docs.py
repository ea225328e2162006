"""The manual's examples run, and its tables and links keep up with the code."""

import dataclasses
import re
from pathlib import Path

import pytest

from jaxserve import SamplingParams
from jaxserve.config import EngineOptions
from tests.checkpoints import write_tiny_llama
from tests.conftest import SMOLLM

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", "docs/library.md", "docs/architecture.md", "docs/grammars.md"]
PAGES += [
    pytest.param(f"docs/{name}.md", marks=pytest.mark.slow) for name in ("decoding", "speculation", "determinism")
]


@pytest.mark.parametrize("page", PAGES)
def test_examples_run(page, tmp_path):
    tokens = 8 if "speculation" in page else 2  # drafts need room
    model = f'"{write_tiny_llama(tmp_path)}", kv_cache_tokens=512, max_num_batched_tokens={tokens}'
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert examples
    for example in examples:
        exec(example.replace(f'"{SMOLLM}"', model), {})


@pytest.mark.parametrize(("page", "values"), [("library", EngineOptions), ("sampling", SamplingParams)])
def test_every_field_is_described(page, values):
    described = set(re.findall(r"`(\w+)", (ROOT / f"docs/{page}.md").read_text()))
    assert {field.name for field in dataclasses.fields(values)} - described <= {"model"}


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
