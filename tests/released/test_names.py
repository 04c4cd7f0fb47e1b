"""Every name that 0.2.0 defined without a leading underscore is there, with its arguments."""

import ast
import dataclasses
import importlib
import importlib.util
import inspect

import pytest

NEED_HOROVOD = {"official.distribute.elastic", "official.distribute.horovod_strategy"}


def definitions(body):
    """Yields the public names that these statements define, each with its statement."""
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names = [node.name]
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            names = [n.id for t in targets for n in ast.walk(t) if isinstance(n, ast.Name)]
        else:
            continue
        yield from ((name, node) for name in names if name[0] != "_" or name == "__init__")


def broken_arguments(old, function):
    """Yields what a call that was written for the signature `old` would trip over."""
    new = {k: v for k, v in inspect.signature(function).parameters.items() if k != "self"}
    positional = [a.arg for a in old.args if a.arg not in ("self", "cls")]
    defaults = dict(zip(reversed(positional), reversed(old.defaults), strict=False))
    defaults |= {a.arg: d for a, d in zip(old.kwonlyargs, old.kw_defaults, strict=True) if d}
    names = positional + [a.arg for a in old.kwonlyargs]
    by_position = [k for k, v in new.items() if v.kind is v.POSITIONAL_OR_KEYWORD]
    if by_position[: len(positional)] != positional:
        yield f"takes {by_position}, not {positional}"
    yield from (f"lacks the argument {name}" for name in names if name not in new)
    for name, parameter in new.items():
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        is_required = parameter.default is parameter.empty and not is_variadic
        if is_required and (name in defaults or name not in names):
            yield f"now requires {name}"
        old_default = defaults.get(name)
        if isinstance(old_default, ast.Constant) and parameter.default != old_default.value:
            yield f"has another default for {name}"


def broken_names(body, owner, path):
    """Yields the faults of the module or class `owner`, whose released statements are `body`."""
    fields = list(getattr(owner, "_fields", ()))
    if dataclasses.is_dataclass(owner):
        fields = [field.name for field in dataclasses.fields(owner) if not field.kw_only]
    old_fields = [n for n, node in definitions(body) if isinstance(node, ast.AnnAssign)]
    old_fields = [name for name in old_fields if name in fields]
    if fields[: len(old_fields)] != old_fields:
        yield f"{path} has the fields {fields}, not {old_fields}"
    for name, node in definitions(body):
        declared = any(name in inspect.get_annotations(c) for c in getattr(owner, "__mro__", ()))
        if not hasattr(owner, name):
            yield from [] if declared else [f"{path}.{name} is gone"]
        elif isinstance(node, ast.ClassDef):
            yield from broken_names(node.body, getattr(owner, name), f"{path}.{name}")
        elif isinstance(node, ast.FunctionDef) and callable(function := getattr(owner, name)):
            yield from (f"{path}.{name} {why}" for why in broken_arguments(node.args, function))


def test_released_names_and_arguments_are_kept(release):
    files = list(release.glob("official/**/*.py"))
    assert len(files) > 100
    faults = []
    for file in files:
        name = ".".join(file.relative_to(release).with_suffix("").parts).removesuffix(".__init__")
        if name not in NEED_HOROVOD or importlib.util.find_spec("horovod"):
            module = importlib.import_module(name)
            faults += broken_names(ast.parse(file.read_text()).body, module, name)
    assert not faults, "\n".join(faults)


@pytest.mark.parametrize(
    ("today", "fault"),
    [
        ("def g(a, b=1): ...", "m.f is gone"),
        ("def f(b, a=1): ...", "m.f takes ['b', 'a'], not ['a', 'b']"),
        ("def f(a, b=2): ...", "m.f has another default for b"),
        ("def f(a, b=1, *, c): ...", "m.f now requires c"),
    ],
)
def test_a_break_is_noticed(today, fault):
    module = type(ast)("m")
    exec(today, vars(module))
    assert fault in broken_names(ast.parse("def f(a, b=1): ...").body, module, "m")
