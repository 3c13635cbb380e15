import re
from pathlib import Path


def test_the_manuals_examples_run():
    text = (Path(__file__).parents[2] / "docs/batch.md").read_text()
    scope = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)).replace(", 1000,", ", 10,"), scope)
    assert scope["answer"].objective == 3
    assert scope["costs"].shape == (10, 3)
    assert scope["outcomes"].algorithms[-1] == "snake"
    assert scope["outcomes"].feasible[:, -1].all()
