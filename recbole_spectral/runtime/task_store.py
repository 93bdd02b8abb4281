"""Resumable work: each finished task has a result file, and only the other tasks are run."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import ClassVar

logger = logging.getLogger(__name__)


class TaskStore[Task, Result](ABC):
    """The results of finished tasks. A subclass defines the names and the format of the files.

    Attributes:
        task_label: The plural noun for the tasks in log messages.
    """

    task_label: ClassVar[str]

    @abstractmethod
    def get_path(self, task: Task) -> Path:
        """Return the path of the result file. Tasks with equal paths are duplicates."""

    @abstractmethod
    def save_result(self, task: Task, result: Result) -> None:
        """Write the result file atomically, so that an interrupted task leaves none."""

    def is_finished(self, task: Task) -> bool:
        """Return whether `task` has a result file."""
        return self.get_path(task).exists()

    def run_missing_tasks(
        self, tasks: Iterable[Task], execute: Callable[[list[Task]], Iterable[tuple[Task, Result]]]
    ) -> None:
        """Run each distinct task that is not finished, and save its result as soon as it arrives.

        Args:
            tasks: All tasks, including the finished ones.
            execute: Runs a list of tasks, and yields each with its result, in any order.
        """
        distinct_tasks = {self.get_path(task): task for task in tasks}.values()
        missing_tasks = [task for task in distinct_tasks if not self.is_finished(task)]
        task_count = len(distinct_tasks)
        finished_count = task_count - len(missing_tasks)
        if finished_count and task_count > 1:
            logger.info("%d of %d %s are already done", finished_count, task_count, self.task_label)
        for task, result in execute(missing_tasks):
            self.save_result(task, result)
