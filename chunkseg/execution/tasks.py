"""A function call in the form in which Dask receives it."""

import uuid
from collections.abc import Callable
from typing import Any

import dask
from dask.delayed import Delayed

from chunkseg.execution.allocator import configure_allocator


class TaskSpec:
    """A function with bound arguments, which Dask neither tokenises nor traverses.

    Parameters
    ----------
    name : str
        The task's name on the dashboard.
    function : callable
        Runs on a worker.
    *arguments
        The last positional arguments of `function`. Each `Delayed` becomes a dependency of the task.
    """

    def __init__(self, name: str, function: Callable[..., Any], *arguments: Any) -> None:
        self.name = name
        self.broadcast_arguments = [value for value in arguments if isinstance(value, Delayed)]
        self._function = function
        self._broadcast_indices = [i for i, value in enumerate(arguments) if isinstance(value, Delayed)]
        self._arguments = [None if isinstance(value, Delayed) else value for value in arguments]

    def __call__(self, broadcast_values: list[Any], *leading_arguments: Any) -> Any:
        """Call the function, with `broadcast_values` as the results of `broadcast_arguments`."""
        configure_allocator()
        arguments = list(self._arguments)
        for index, value in zip(self._broadcast_indices, broadcast_values, strict=True):
            arguments[index] = value
        return self._function(*leading_arguments, *arguments)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"broadcast_arguments": []}

    def __dask_tokenize__(self) -> int:
        return id(self)

    def generate_key(self) -> str:
        """Return a unique task key, so that a long-lived cluster never returns a stale result."""
        return f"{self.name}-{uuid.uuid4().hex}"

    def create_task(self) -> Delayed:
        """Return the call as a Dask task."""
        # A tuple key makes the task a group of its own. Dask assigns whole groups to spans.
        key = (self.generate_key(), 0)
        return dask.delayed(self, name=self.name, traverse=False)(self.broadcast_arguments, dask_key_name=key)


def create_constant_task(name: str, value: Any) -> Delayed:
    """Return a task called `name` whose result is `value`."""
    return TaskSpec(name, _return_value, value).create_task()


def _return_value(value: Any) -> Any:
    return value
