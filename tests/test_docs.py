"""The manual's examples run as they stand."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.server import Server
from tokenmill.cli.serve import serve

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "models/README.md"]


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.fixture
def as_a_user(exported, checkpoint, tmp_path):
    """Runs an example in an empty folder, with the tiny model in place of the hub's."""

    def run(command, code, model):
        env = os.environ | {
            "XDG_CACHE_HOME": str(tmp_path),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        }
        subprocess.run(
            [*command, code.replace(Server.REAL_MODEL, str(model))], cwd=tmp_path, env=env, check=True
        )

    return run


def test_the_api_page(as_a_user, server, exported):
    code = "\n".join(examples("docs/api.md", "python")).replace("http://127.0.0.1:8000", server.url)
    as_a_user([sys.executable, "-c"], code, exported())
    as_a_user(["sh", "-ec"], "\n".join(examples("docs/api.md", "sh")), exported())


def test_the_export_page(as_a_user, checkpoint):
    as_a_user(["sh", "-ec"], "\n".join(examples("docs/export.md", "sh")), checkpoint)


@pytest.mark.parametrize(("index", "layout"), list(enumerate(["dynamic", "static", "blocks"])))
def test_each_layouts_loop_gives_transformers_tokens(exported, model, index, layout):
    preamble, *loops = examples("docs/export.md", "python")
    names = {"folder": exported(precision="fp32", layout=layout), "prompt": list(range(50, 62))}
    exec(preamble + loops[index], names)
    assert names["tokens"] == model.generate(torch.tensor([names["prompt"]]), max_new_tokens=8)[0].tolist()


def test_every_flag_is_documented():
    text = (ROOT / "docs/configuration.md").read_text()
    flags = [(option.secondary_opts or option.opts)[0] for option in serve.params[1:]]
    assert [flag for flag in flags if f"`{flag}`" not in text] == []


def test_links_lead_somewhere():
    links = [
        page.parent / target
        for page in PAGES
        for target in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text())
    ]
    assert links
    assert [link for link in links if not link.exists()] == []
