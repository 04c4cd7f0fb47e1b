"""The manual keeps up with the code. `python -m tests.test_docs` writes docs/flags.md anew."""

import importlib
import re

import pytest

from official.command import flags
from official.training.settings import Settings
from tests.support import ROOT

HEAD = """# Flags

`python -m official.MODEL --help` shows the same, with that model's defaults. A switch is written
`--name` or `--noname`. *On resume* says what happens when `--model_dir` names a run: a flag is
*kept* from the run unless you give it, *fixed* for the run's life, or *forgotten* after each
command.
"""
PAGES = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("official/*/README.md")]


def flag_reference():
    sections = {}
    kinds = [
        importlib.import_module(f"official.{m}.settings")
        for m in ("mnist", "resnet", "unet", "detr")
    ]
    kinds = [v for m in kinds for v in vars(m).values() if "model" in getattr(v, "__dict__", ())]
    for kind in [Settings, *kinds]:
        for title, names in flags.groups(kind).items():
            sections.setdefault(title, (kind, names))
    lines = [HEAD]
    for title, (kind, names) in sections.items():
        users = [k.model for k in kinds if title in flags.groups(k)]
        lines += [f"## {title}", ""]
        lines += [f"For {', '.join(users)}.", ""] if len(users) < len(kinds) else []
        lines += ["| flag | default | on resume | meaning |", "| --- | --- | --- | --- |"]
        for name in names:
            about, choices = kind.about()[name], flags.kind_of(kind, name)[1]
            values = {flags.show(getattr(k(), name)) for k in kinds if k.model in users}
            head = f"`--{name}`" + (f", `-{about.short}`" if about.short else "")
            options = f" One of {', '.join(f'`{c}`' for c in choices)}." if choices else ""
            default = values.pop() if len(values) == 1 else "by model"
            on_resume = about.on_resume.name.lower()
            lines.append(f"| {head} | {default} | {on_resume} | {about.help}{options} |")
        lines.append("")
    return "\n".join(lines)


def test_the_flag_reference_is_current():
    assert (ROOT / "docs/flags.md").read_text() == flag_reference()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


if __name__ == "__main__":
    (ROOT / "docs/flags.md").write_text(flag_reference())
