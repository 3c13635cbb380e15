"""The manual's own examples run."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LINK = r"\]\((?!http)([^)#]*)#?([^)]*)\)"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.slow
def test_the_tutorial_prints_what_it_says(tmp_path):
    page = "docs/tutorial.md"
    make_log, call = blocks(page, "python")
    subprocess.run([sys.executable, "-c", make_log], cwd=tmp_path, check=True)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    script = "".join(blocks(page, "sh"))
    printed = subprocess.check_output(["bash", "-ec", script], cwd=tmp_path, env=environment, text=True)

    def words_and_numbers(text):
        parts = re.split(r"(\d+\.?\d*)", " ".join(text.split()))
        return parts[::2], [float(number) for number in parts[1::2]]

    words, numbers = words_and_numbers(*blocks(page, "text"))
    found = words_and_numbers(re.search(r"^Autoscaling to .*", printed, re.MULTILINE)[0])
    assert found == (words, pytest.approx(numbers, rel=0.02))
    assert "Each policy by outage.start" in printed and (tmp_path / "results/web/fleet.png").exists()
    assert subprocess.check_output([sys.executable, "-c", call], cwd=tmp_path, text=True) == "send it to machine 1\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "expected"),
    [
        ("README.md", "earliest-finish"),
        ("docs/compare.md", "is the smallest fleet"),
        ("docs/balancers.md", "best_fit"),
        ("docs/training.md", "discount=0.9"),
    ],
)
def test_python_examples(page, expected, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks(page, "python")), {})
    assert expected in capsys.readouterr().out


def leads_somewhere(page, target, anchor):
    linked = page.parent / target if target else page
    if not (anchor and linked.exists()):
        return linked.exists()
    headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_links_lead_somewhere():
    pages = ROOT / "README.md", *ROOT.glob("docs/*.md")
    links = [(page, *link) for page in pages for link in re.findall(LINK, page.read_text())]
    assert len(links) > len(pages)
    assert [link for link in links if not leads_somewhere(*link)] == []
