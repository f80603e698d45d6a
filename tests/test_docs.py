"""The Python examples in the docs run."""

import re
from pathlib import Path

import pytest
import toys

import epsball as eb

PAGES = [page for page in sorted((Path(__file__).parents[1] / "docs").glob("*.md")) if "```python" in page.read_text()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page):
    model = toys.mixer()
    images, labels = toys.problem(model, 12)
    given = {"eb": eb, "model": model, "images": images, "labels": labels}
    names = given | {"source": model, "target": toys.cnn(), "other": toys.vit()}
    for example in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(example, names)
    assert any(isinstance(value, eb.Result) for value in names.values())
