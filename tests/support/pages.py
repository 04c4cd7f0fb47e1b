"""The examples in a page of the manual."""

import re
from pathlib import Path

from tests.support import processes, run
from tests.support.processes import PYTHON


def examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_examples(page):
    """The Python examples may use what the page's commands have made before them."""
    before_them = page.read_text().partition("```python")[0]
    for model, arguments in re.findall(
        r"^python -m official\.(\w+) (.*)", before_them, re.MULTILINE
    ):
        run(model, arguments)
    Path("example.py").write_text("\n".join(examples(page, "python")))
    done = processes.finish(PYTHON, "example.py")
    assert done.status == 0, done.output
