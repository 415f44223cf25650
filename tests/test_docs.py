"""The manual's examples run, on the smallest model, and its links resolve."""

import json
import re
import shlex
from pathlib import Path

import pytest
from support import SMALL_MODEL_NAME

from cpullm_ipex.cli.main import build_parser
from cpullm_ipex.offline.batch import BatchRequest
from cpullm_ipex.serving.api.routes import ENDPOINTS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def list_code_blocks(language):
    pattern = re.compile(f"```{language}\n(.*?)```", re.DOTALL)
    return [
        pytest.param(code, id=page.stem)
        for page in PAGES
        for code in pattern.findall(page.read_text())
    ]


@pytest.mark.parametrize("code", list_code_blocks("python"))
def test_python_examples_run(code, server, capsys):
    code = re.sub(r"HuggingFaceTB/SmolLM2-[\w.]+-Instruct", SMALL_MODEL_NAME, code)
    exec(code.replace("http://127.0.0.1:8000", server.url), {})
    assert capsys.readouterr().out.strip()


def test_commands_and_bodies_parse():
    scripts = "".join(block.values[0] for block in list_code_blocks("sh")).replace("\\\n", " ")
    commands = re.findall(r"(?:^cpullm-ipex|-m cpullm_ipex) (.*)", scripts, re.MULTILINE)
    assert len(commands) > 10
    for command in commands:
        assert build_parser().parse_args(shlex.split(command, comments=True)).handler
    for block in list_code_blocks("json"):
        entry = BatchRequest.parse(block.values[0])
        assert ENDPOINTS[entry.url].body_type.parse(json.dumps(entry.body))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_resolve(page):
    for file, anchor in re.findall(r"\]\(([\w./]*)(?:#([\w-]+))?\)", page.read_text()):
        text = (page.parent / file if file else page).read_text()
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        assert anchor in [
            "",
            *(re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings),
        ]


def test_documented_tests_exist():
    sources = "".join(path.read_text() for path in ROOT.glob("tests/**/*.py"))
    documented_names = {
        name for page in PAGES for name in re.findall(r"`(test_\w+)`", page.read_text())
    }
    assert len(documented_names) > 40
    assert documented_names <= set(re.findall(r"def (test_\w+)", sources))
