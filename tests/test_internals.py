import keras
import pytest

from official import internals
from official.errors import UserError
from official.internals import keras_hooks, strategy_hooks


def test_a_hook_that_keras_has_renamed_is_named(monkeypatch):
    name = "_all_reduce_sum_gradients"
    [owner] = [base for base in keras.Optimizer.__mro__ if name in vars(base)]
    monkeypatch.delattr(owner, name)
    with pytest.raises(UserError, match=f"needs keras.Optimizer.{name}.*constraints.txt"):
        internals.check(keras_hooks.HOOKS)


@pytest.mark.parametrize(
    ("module", "example"),
    [(keras_hooks, "_all_reduce_sum_gradients"), (strategy_hooks, "_use_merge_call")],
)
def test_every_private_name_that_a_class_overrides_is_checked(module, example):
    checked = {path.rpartition(".")[2] for paths in module.HOOKS.values() for path in paths}
    classes = [v for v in vars(module).values() if isinstance(v, type)]
    overrides = {
        name
        for kind in classes
        if kind.__module__ == module.__name__
        for name, value in vars(kind).items()
        if name[0] == "_" and name[1] != "_" and callable(value)
    }
    assert example in overrides
    assert overrides <= checked
