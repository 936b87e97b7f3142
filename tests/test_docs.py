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
CLIENT_PAGES = ["docs/api.md", "docs/structured-output.md", "docs/offline.md"]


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


@pytest.mark.parametrize("page", CLIENT_PAGES)
def test_a_pages_python_runs_by_itself(as_a_user, server, exported, page):
    code = "\n".join(examples(page, "python")).replace("http://127.0.0.1:8000", server.url)
    assert code
    as_a_user([sys.executable, "-c"], code, exported())


def test_the_commands_without_a_server(as_a_user, exported):
    as_a_user(["sh", "-ec"], "\n".join(examples("docs/offline.md", "sh")), exported())


def test_the_export_page(as_a_user, checkpoint):
    as_a_user(["sh", "-ec"], "\n".join(examples("docs/export.md", "sh")), checkpoint)


@pytest.mark.parametrize(("index", "layout"), list(enumerate(["dynamic", "static", "blocks"])))
def test_each_layouts_loop_gives_transformers_tokens(exported, model, index, layout):
    preamble, *loops = examples("docs/layouts.md", "python")
    names = {"folder": exported(precision="fp32", layout=layout), "prompt": list(range(50, 62))}
    exec(preamble + loops[index], names)
    assert names["tokens"] == model.generate(torch.tensor([names["prompt"]]), max_new_tokens=8)[0].tolist()


def test_every_flag_is_documented():
    text = (ROOT / "docs/configuration.md").read_text()
    flags = [(option.secondary_opts or option.opts)[0] for option in serve.params[1:]]
    assert [flag for flag in flags if f"`{flag}`" not in text] == []


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_links_lead_somewhere():
    links = [
        (page.parent / target if target else page, anchor)
        for page in PAGES
        for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text())
    ]
    assert links
    assert [path for path, _ in links if not path.exists()] == []
    assert [(path, anchor) for path, anchor in links if anchor and anchor not in anchors(path)] == []


@pytest.mark.parametrize("page", ["docs/architecture.md", "CONTRIBUTING.md"])
def test_the_files_that_a_page_names_exist(page):
    names = re.findall(r"`(\w+/[\w/]+\.py)`", (ROOT / page).read_text())
    assert names
    roots = [ROOT, ROOT / "service/tokenmill"]
    assert [name for name in names if not any((root / name).exists() for root in roots)] == []
