"""The manual keeps up with the code. `python -m tests.test_docs` rewrites the generated pages."""

import argparse
import ast
import importlib
import inspect
import json
import pkgutil
import re
from pathlib import Path

import pytest

from official.settings import flag_help, flags
from official.training.settings import Settings
from tests.support import ROOT, hub_model, processes
from tests.support.pages import examples, run_examples
from tests.support.processes import PYTHON

HEAD = """# Flags

`python -m official.MODEL --help` shows the same, with that model's defaults. A switch is written
`--name` or `--noname`. *On resume* says what happens when `--model_dir` names a run: a flag is
*kept* from the run unless you give it, *fixed* for the run's life, or *forgotten* after each
command.
"""
REFERENCE_HEAD = """# Reference

These are the names to build on, and later releases keep them working. They are each module's
`__all__`, and the [changelog](../CHANGELOG.md) has the upgrade step for any exception. Follow a
link, or call `help`, for the arguments and shapes. [Write a task](task.md) shows how they fit
together.

The names that the templates use can also be imported straight from `official.training`,
`official.datasets`, `official.datasets.formats` and `official.layers`.
"""
SECTIONS = {
    "Running": r"api|command|errors|utils",
    "Tasks": r"training",
    "Layers": r"layers",
    "Data": r"datasets\.(?!formats)",
    "File formats": r"datasets\.formats",
    "Others": r"",
}
TUTORIAL = ROOT / "docs/tutorial.md"
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("official/*/README.md")]


def flag_reference():
    sections = {}
    kinds = [
        importlib.import_module(f"official.{m}.settings")
        for m in ("mnist", "resnet", "unet", "detr")
    ]
    kinds = [v for m in kinds for v in vars(m).values() if "model" in getattr(v, "__dict__", ())]
    for kind in [Settings, *kinds]:
        for title, names in flag_help.groups(kind).items():
            sections.setdefault(title, (kind, names))
    lines = [HEAD]
    for title, (kind, names) in sections.items():
        users = [k.model for k in kinds if title in flag_help.groups(k)]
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


def describe_names(path):
    """Yields a table row for each name in the `__all__` of a module."""
    module = importlib.import_module(module_name(path))
    for name in module.__all__:
        value = getattr(module, name)
        defined_by_us = getattr(value, "__module__", "").startswith("official")
        if defined_by_us and (inspect.isfunction(value) or inspect.isclass(value)):
            docstring = ast.get_docstring(ast.parse(inspect.getsource(value)).body[0])
            assert docstring, f"{module.__name__}.{name} is public, and has no docstring"
            yield f"| `{name}{arguments_of(value)}` | {docstring.splitlines()[0]} |"
        else:
            yield f"| `{name}` | {comment_on(name, path)} |"


def arguments_of(value):
    if not inspect.isfunction(value):
        return ""
    parameters = inspect.signature(value).parameters.values()
    bare = [p.replace(annotation=p.empty, default=p.empty) for p in parameters if p.name[0] != "_"]
    return str(inspect.Signature(bare))


def comment_on(name, path):
    """A type or a constant is described by a comment beside it or on the line above."""
    pattern = rf"^(?:# (.*)\n)?{name}\b[^#\n]*(?:# (.*))?$"
    above, beside = re.search(pattern, path.read_text(), re.MULTILINE).groups()
    assert above or beside, f"{name} in {path} is public, and has no comment"
    return beside or above


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def name_reference():
    public = [p for p in sorted(ROOT.glob("official/**/*.py")) if "\n__all__ = " in p.read_text()]
    lines = [REFERENCE_HEAD]
    by_title = {title: [] for title in SECTIONS}
    for path in public:
        name = module_name(path).removeprefix("official.")
        by_title[next(t for t, starts in SECTIONS.items() if re.match(starts, name))].append(path)
    for title, paths in by_title.items():
        lines += [f"## {title}", ""]
        for path in paths:
            lines += [f"### [`{module_name(path)}`](../{path.relative_to(ROOT)})", ""]
            lines += ["| name | is |", "| --- | --- |", *describe_names(path), ""]
    return "\n".join(lines)


GENERATED = {"docs/flags.md": flag_reference, "docs/reference.md": name_reference}


@pytest.mark.parametrize("page", GENERATED)
def test_a_generated_page_is_current(page):
    assert (ROOT / page).read_text() == GENERATED[page]()


@pytest.mark.parametrize("template", ["mnist", "resnet", "unet", "detr", "../examples"])
def test_a_template_uses_only_public_names(template):
    used = set()
    for path in (ROOT / "official" / template).glob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        imported = {
            alias.asname or alias.name: f"{node.module}.{alias.name}"
            for node in nodes
            if isinstance(node, ast.ImportFrom) and str(node.module).startswith("official")
            for alias in node.names
        }
        modules = {k: v for k, v in imported.items() if inspect.ismodule(pkgutil.resolve_name(v))}
        used |= {v for k, v in imported.items() if k not in modules}
        used |= {
            f"{modules[node.value.id]}.{node.attr}"
            for node in nodes
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in modules
        }
    pairs = [name.rsplit(".", 1) for name in sorted(used)]
    assert pairs
    assert not [
        p for p in pairs if p[1] not in getattr(importlib.import_module(p[0]), "__all__", ())
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if examples(page, "python") and page != TUTORIAL],
    ids=lambda page: page.name,
)
def test_the_python_examples_run(page):
    run_examples(page)


@pytest.mark.slow
def test_the_tutorial_ends_in_an_export_that_knows_grass():
    hub_model("timm/resnet18.a1_in1k")
    commands = [line for block in examples(TUTORIAL, "sh") for line in block.splitlines()]
    for command in (line for line in commands if not line.startswith("pip ")):
        done = processes.finish(PYTHON, command.removeprefix("python "))
        assert done.status == 0, done.output
    Path("example.py").write_text("\n".join(examples(TUTORIAL, "python")))
    assert processes.finish(PYTHON, "example.py").output.splitlines()[-1] == "grass"
    assert json.loads(Path("runs/surfaces/results.json").read_text())["eval"]["accuracy"] == 1
    for picture in ("look/contact_sheet.png", "surfaces/confusion_matrix.png"):
        assert Path("runs", picture).exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    for page, generate in GENERATED.items():
        (ROOT / page).write_text(generate())
