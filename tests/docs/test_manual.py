"""The manual is true to the code: its reference is current, its links lead somewhere, and its commands work."""

import importlib
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from neuron_hf import settings
from neuron_hf.cli import commands
from neuron_hf.recipes import catalog
from tests.docs import reference
from tests.support import processes

ROOT = processes.ROOT
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.MULTILINE | re.DOTALL)
    return [block for page in PAGES for block in pattern.findall(page.read_text())]


def words_of(line):
    """Without the variables before the command, and what is redirected after it."""
    words = [*shlex.split(line, comments=True), ">"]
    while re.match(r"[A-Z_]+=", words[0]):
        del words[0]
    return words[: words.index(">")]


LINES = sorted({shlex.join(words_of(x)) for block in blocks("bash") for x in block.replace("\\\n", "").splitlines()})
OURS = [line for line in LINES if line.startswith("neuron-hf ")]
CHEAP = [line for line in OURS if re.match(r"neuron-hf (--version|list|recipes|use|cache list)", line)]
# The others need Trainium, a cluster, the reader's own script or gated weights.
_ON_THE_EMULATOR = r"neuron-hf (doctor|verify|rehearse(?!.*chat-model)|run (--dry-run|.*smollm2))|python grpo\.py"
SLOW = [line for line in LINES if re.match(_ON_THE_EMULATOR, line)]


@pytest.fixture
def readers_folder(tmp_path, monkeypatch):
    """It holds the examples, and each file that the manual shows under its name."""
    for block in blocks("(?:python|yaml)"):
        if name := re.match(r"# (\w+\.(?:py|yaml))\n", block):
            (tmp_path / name[1]).write_text(block)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))


def status_of(line):
    try:
        return commands.main(shlex.split(line)[1:])
    except SystemExit as stop:
        return stop.code


def test_the_reference_is_current():
    assert reference.PAGE.read_text() == reference.page(), "run `python -m tests.docs.reference`"


@pytest.mark.parametrize("line", OURS)
def test_a_command_parses_and_its_recipe_resolves(line, readers_folder, monkeypatch):
    def resolve(arguments):
        given = vars(arguments)
        job = given.get("job") or given.get("recipe") or ""
        rest = given.get("job_arguments") or given.get("overrides") or []
        target, *overrides = job if isinstance(job, list) else [job, *rest]
        if target and not target.endswith(".py"):
            is_model = "/" in target and given.get("shapes_only")
            recipe = "qwen3-0.6b-sft" if is_model else target
            catalog.resolve(recipe, [word for word in overrides if word != "--accelerate"])
        return 0

    for name in commands.COMMANDS.keys() & {shlex.split(line)[1]}:
        monkeypatch.setattr(importlib.import_module(f"{commands.__name__}.{name}"), "run", resolve)
    assert status_of(line) == 0


@pytest.mark.parametrize("line", CHEAP)
def test_a_cheap_command_runs(line, readers_folder, capsys):
    assert status_of(line) == 0
    assert capsys.readouterr().out


@pytest.mark.full
@pytest.mark.parametrize("line", SLOW)
def test_a_slow_command_runs(line, readers_folder):
    program, *words = shlex.split(line)
    subprocess.run([sys.executable, "make_chats.py"], check=True)
    command = [sys.executable, *["-m", "neuron_hf"] * (program == "neuron-hf"), *words]
    done = subprocess.run(command, env=processes.environment(processes.NEURON), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_files_that_it_shows_can_be_read(readers_folder):
    for block in blocks("python"):
        compile(block, "the manual", "exec")
    assert [catalog.resolve(path).name for path in Path().glob("*.yaml")] == ["mine"]


def test_the_scripts_and_variables_that_it_names_exist():
    text = "\n".join(page.read_text() for page in PAGES)
    assert set(re.findall(r"NEURON_HF_[A-Z_]+", text)) == set(settings.VARIABLES)
    paths = set(re.findall(r"(?<![\w/])(?:examples|scripts|tests)/[\w/.]*\w", text))
    assert [path for path in paths if not (ROOT / path).exists()] == []
    modules = re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", (ROOT / "docs/architecture.md").read_text())
    assert [path for path in modules if not any((base / path).exists() for base in (ROOT, ROOT / "neuron_hf"))] == []


@pytest.mark.parametrize("name", ["README.md", "CONTRIBUTING.md", "CHANGELOG.md"])
def test_links_from_outside_the_site_lead_somewhere(name):
    """MkDocs checks those inside it."""
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]+)#?([^)]*)\)", (ROOT / name).read_text()):
        headings = re.findall(r"^#+ (.*)", (ROOT / path).read_text(), re.MULTILINE)
        assert anchor in {"", *(re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings)}, path
