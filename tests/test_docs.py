"""The examples in the docs run, and their links lead somewhere."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import toys
from typer.main import get_command

import epsball as eb
from epsball import parts
from epsball.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    """Each block's text, and the file that it is to be saved as."""
    return re.findall(rf'```{language}(?: title="(.+?)")?\n(.*?)```', page.read_text(), re.DOTALL)


@pytest.mark.usefixtures("short_suites")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(toys.__file__, "nets.py")
    toys.save_stripes(tmp_path / "pictures.npz", 12)
    model = toys.mixer()
    images, labels = toys.problem(model, 12)
    given = {"eb": eb, "model": model, "images": images, "labels": labels}
    names = given | {"source": model, "target": toys.cnn(), "other": toys.vit()}
    for file, text in blocks(page, "(?:python|toml)"):
        Path(file).write_text(text) if file else exec(text, names)
    assert any(isinstance(value, eb.Result) for value in names.values())


def test_a_part_from_a_users_file_takes_under_20_lines_and_takes_effect(cli, tmp_path):
    file, text = blocks(ROOT / "docs" / "extending.md", "python")[0]
    assert len(text.splitlines()) < 20
    (tmp_path / file).write_text(text)
    model, images = toys.cnn(), toys.pictures(4)
    plain, idle, blurred = (
        eb.attack(model, images, None, "mim" + part).images
        for part in ("", f"+{tmp_path / file}:Blur(most=0)", f"+{tmp_path / file}:Blur")
    )
    assert (plain == idle).all()
    assert (plain != blurred).any()
    data = toys.save_arrays(tmp_path / "data.npz", images, None)
    assert cli("attack", data, "--model", f"{toys.__file__}:cnn", "--attack", f"mim+{tmp_path / file}:Blur")[0] == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_use_real_options_and_links_lead_somewhere(page):
    commands = get_command(app).commands
    for _, text in blocks(page, "sh"):
        for line in re.findall(r"\bepsball (\w.*)", text):
            name, *words = shlex.split(line, comments=True)
            options = {option for parameter in commands[name].params for option in parameter.opts}
            assert {word for word in words if word.startswith("--")} <= options
    for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
        assert (page.parent / target).exists()
        headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_architecture_page_names_real_files_and_every_package():
    source = ROOT / "src" / "epsball"
    text = (ROOT / "docs" / "architecture.md").read_text()
    paths = re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", text)
    assert len(paths) > 30
    assert [path for path in paths if not (source / path).exists() and not (ROOT / path).exists()] == []
    assert [init.parent for init in source.glob("**/*/__init__.py") if f"{init.parent.name}/" not in text] == []


def test_everything_public_has_a_docstring():
    for module in (eb, parts):
        for name in set(module.__all__) - {"PAPER_ATTACKS"}:
            text = getattr(module, name).__doc__
            assert text, name
            assert not text.startswith(f"{name}("), name  # what a dataclass gets if it has none
