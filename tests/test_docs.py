import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SNIPPETS = {
    page.name: re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    for page in sorted(ROOT.glob("docs/*.md"))
    # tests/libraries runs this page, which needs other packages.
    if page.name != "libraries.md"
}


@pytest.mark.slow_except("index.md")
@pytest.mark.parametrize("page", [page for page, snippets in SNIPPETS.items() if snippets])
def test_each_pages_snippets_run_in_order(page):
    exec("\n".join(SNIPPETS[page]), {})
