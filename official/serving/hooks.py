"""Which of a task's export methods still describe what it serves."""

from typing import Any

from official.training.task import Task


def call(task: Task[Any], name: str) -> Any:
    """Calls the task's method, or the default if a subclass has since changed what is served.

    An inherited method would else export the parent's computation, and pass its own check.
    """
    for ancestor in type(task).__mro__:
        if name in vars(ancestor):
            break
        if vars(ancestor).keys() & {"serve", "endpoints"}:
            return getattr(Task, name)(task)
    return getattr(task, name)()
