import re
from pathlib import Path


def examples(page, language):
    text = (Path(__file__).parents[2] / "docs" / page).read_text()
    return "".join(re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL))


def test_the_commands_print_what_the_page_shows(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for line in examples("batch.md", "sh").splitlines():
        if written := re.fullmatch(r"printf '(.*)' > (.*)", line):
            Path(written[2]).write_text(written[1].replace("\\n", "\n"))
        else:
            assert (ran := cli(*line.split()[1:])).code == 0
    assert ran.out.split("\n\n")[-1] in examples("batch.md", "text")


def test_the_examples_in_python_run():
    exec(examples("batch.md", "python") + examples("batch-algorithms.md", "python"), scope := {})
    assert (scope["answer"].objective, scope["answer"].stranded.tolist()) == (2, [0, 0])
    assert scope["costs"].shape == (1000, 3)
    assert scope["outcomes"].algorithms[-1] == "snake"
    assert scope["outcomes"].feasible[:, -1].all()
