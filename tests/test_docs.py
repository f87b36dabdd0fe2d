"""The manual's code runs, its commands and settings exist, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest
import torch

from pykernels import cli, models
from pykernels.models import checkpoints
from tests.training import small

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
OPTION = r"(?<![\w-])--[a-z][a-z-]+"
OTHERS_OPTIONS = {
    *("--benchmark-max-time", "--benchmark-min-rounds"),
    *("--no-build-isolation", "--nproc-per-node"),
}


def text_of(*paths):
    return "\n".join(path.read_text(encoding="utf-8") for path in paths)


def sources(*patterns):
    return text_of(*(path for pattern in patterns for path in ROOT.glob(pattern)))


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", text_of(page), re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", text_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.fixture
def readers_folder(tmp_path, monkeypatch):
    """Has the photos that the pages name. In place of the hub's weights come some for 32x32."""

    def download(name):
        path = tmp_path / "weights.pth"
        torch.save(models.resnet18().state_dict(), path)
        path.with_name("config.json").write_text('{"input_size": 32, "mean": [0], "std": [1]}')
        return path

    small.photos(tmp_path / "photos/train", 2)
    small.photo(tmp_path / "new.jpg")
    monkeypatch.setattr(checkpoints, "_download", download)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_examples_run(readers_folder, page):
    for block in blocks(page, "python"):
        exec(block, {})


def test_commands_parse():
    script = "".join(block for page in PAGES for block in blocks(page, "sh")).replace("\\\n", "")
    commands = [shlex.split(line, comments=True) for line in script.splitlines()]
    ours = [words[words.index("pykernels") + 1 :] for words in commands if "pykernels" in words]
    assert ours
    for arguments in ours:
        cli.make_parser().parse_args(arguments)


def test_options_in_the_manual_are_those_of_the_programs(capsys):
    for command in ("bench", "train", "predict"):
        with pytest.raises(SystemExit, match="0"):
            cli.make_parser().parse_args([command, "--help"])
    helps = re.findall(r"^  (--[a-z-]+)", capsys.readouterr().out, re.MULTILINE)
    scripts = re.findall(r'"(--[a-z-]+)"', sources("benchmarks/conftest.py", "examples/*.py"))
    shown = set(re.findall(OPTION, text_of(*PAGES)))
    assert not set(helps) - shown
    assert not shown - {*helps, *scripts, *OTHERS_OPTIONS}


def test_variables_and_make_targets_exist():
    manual, makefile = text_of(*PAGES), sources("Makefile")
    code = sources("setup.py", "csrc/**/*.*", "pykernels/**/*.py", "tests/*.py", "benchmarks/*.py")
    assert not [name for name in re.findall(r"PYKERNELS_\w+", manual) if f'"{name}"' not in code]
    targets = re.findall(r"(?:`|^)make ([a-z-]+)", manual, re.MULTILINE)
    assert targets and not [name for name in targets if f"\n{name}:" not in makefile]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", text_of(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
