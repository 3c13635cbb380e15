"""The manual's examples run, and its links and flags exist."""

import re

import pytest
import typer

from jaxsched.cli.main import app
from tests.manual.examples import ROOT, Examples, assert_printed
from tests.manual.inputs import write_inputs

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SCRIPTS = ("eval", "figures", "train")
PAGE = r"docs/[\w-]+\.md"
OUR_SPAN = r"(?<![^\s(\[])`((?:--|(?:jaxsched|compare|size|sweep|solve|train|export|calibrate) )[^`]*)`"
OTHER_PROGRAMS = {"--gpus-per-task", "--enable-expert-parallel"}  # flags of Slurm and vLLM
LINK = r"\]\((?!http)([^)#]*)#?([^)]*)\)"


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = Examples(page)
    write_inputs("".join(block.text for block in examples.blocks), tmp_path)
    examples.run()


@pytest.mark.parametrize(
    ("page", "complaint"),
    [
        ("```sh\njaxsched compare nothing.csv\n```", "status 2"),
        ("```sh\nsrun jaxsched compare --no-such-flag\n```", "no-such-flag"),
        ("```sh\nfalse\n```", "sh block failed"),
        ("```sh\npython -m eval.nothing\n```", "does not exist"),
        ("```python\nprint('3 nodes')\n```\n```text output\n4 nodes\n```", "3 nodes"),
        ("```toml\n[[group]]\ncores = 3\n```", "cores"),
        ("```\njaxsched compare\n```", "needs one of the languages"),
    ],
)
def test_a_broken_example_fails(page, complaint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "page.md").write_text(page)
    with pytest.raises(Exception, match=complaint):
        Examples(tmp_path / "page.md").run()


def test_output_is_found_among_other_lines_whatever_their_spacing():
    assert_printed("mean  1,000.0\n----\np99 0.5", "Read it.\nmean 1,001.5 ------ p99  0.501\nRan.")


def leads_somewhere(page, target, anchor):
    linked = page.parent / target if target else page
    if not (anchor and linked.exists()):
        return linked.exists()
    headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_links_lead_somewhere():
    links = [(page, *link) for page in (*PAGES, ROOT / "CHANGELOG.md") for link in re.findall(LINK, page.read_text())]
    assert len(links) > len(PAGES)
    assert [(page.name, *link) for page, *link in links if not leads_somewhere(page, *link)] == []


def test_the_readme_leads_to_every_page():
    readme, *pages = PAGES
    assert [page.name for page in pages if f"docs/{page.name}" not in readme.read_text(encoding="utf-8")] == []


def code_of(*folders):
    return {path: path.read_text(encoding="utf-8") for folder in folders for path in (ROOT / folder).rglob("*.py")}


def test_the_pages_that_the_code_names_exist():
    named = [(path, page) for path, code in code_of("jaxsched", *SCRIPTS).items() for page in re.findall(PAGE, code)]
    assert named and [(path.name, page) for path, page in named if not (ROOT / page).exists()] == []


def flags_of(command):
    own = {flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)}
    return own.union(*map(flags_of, getattr(command, "commands", {}).values()))


def test_the_flags_in_the_text_exist():
    """A span of code that starts with a flag, or with our command, holds only flags of ours or of our scripts."""
    known = flags_of(typer.main.get_command(app)) | OTHER_PROGRAMS | {"--help"}
    known |= {f"--{name}" for name in re.findall(r'"(?:--)?([\w-]+)"', "".join(code_of(*SCRIPTS).values()))}
    spans = [(page.name, span) for page in PAGES for span in re.findall(OUR_SPAN, page.read_text(encoding="utf-8"))]
    used = {(page, flag) for page, span in spans for flag in re.findall(r"(?<!\S)--[a-z][\w-]*", span)}
    assert used and {(page, flag) for page, flag in used if flag not in known} == set()
