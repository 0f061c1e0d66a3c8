import os
import re
from pathlib import Path

import pytest

os.environ["KERAS_BACKEND"] = "jax"
# KerasHub installs TensorFlow, which transformers would spend seconds on.
os.environ["USE_TF"] = "0"

PAGE = Path(__file__).parents[2] / "docs" / "libraries.md"


@pytest.fixture
def snippets():
    """Finds the Python blocks under one of the page's headings."""
    sections = re.split(r"^##+ ", PAGE.read_text(encoding="utf-8"), flags=re.MULTILINE)
    by_title = dict(section.split("\n", 1) for section in sections)
    return lambda title: re.findall(r"```python\n(.*?)```", by_title[title], re.DOTALL)


@pytest.fixture
def run_section(snippets):
    """Runs the blocks under a heading, and returns the names that they define."""

    def run(title):
        names = {}
        exec("\n".join(snippets(title)), names)
        return names

    return run
