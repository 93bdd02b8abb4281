"""Run the jobs of an experiment in groups that share work, and reuse their stored outcomes."""

import logging
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import override

import torch
from tqdm import tqdm

from recbole_spectral.errors import describe_error
from recbole_spectral.experiments.execution import worker
from recbole_spectral.experiments.execution.jobs import (
    TRAINING_KEY_LENGTH,
    FinishedJob,
    Job,
    JobOutcome,
)
from recbole_spectral.experiments.plans import Plan
from recbole_spectral.io.locks import lock_directory
from recbole_spectral.io.output import require_writable
from recbole_spectral.runtime.executors import create_executor
from recbole_spectral.runtime.task_store import TaskStore

logger = logging.getLogger(__name__)
type _Batch = list[Job]  # Jobs that are evaluated from one fitted model.
type _Group = list[_Batch]  # Batches that run in one process, because they share an SVD.


class _OutcomeStore(TaskStore[Job, JobOutcome]):
    """The outcomes of the successful jobs of an experiment, in `runs/KEY.npz`.

    Attributes:
        outcomes: The outcomes that were loaded or saved, including failures, by job key.
    """

    task_label = "runs"

    def __init__(self, output_directory: Path) -> None:
        self.output_directory = output_directory
        self.outcomes: dict[str, JobOutcome] = {}

    @override
    def get_path(self, task: Job) -> Path:
        return self.output_directory / "runs" / f"{task.key}.npz"

    @override
    def is_finished(self, task: Job) -> bool:
        outcome = JobOutcome.load(self.get_path(task))
        if outcome is None or not task.can_reuse_outcome(outcome):
            return False
        self.outcomes[task.key] = outcome
        return True

    @override
    def save_result(self, task: Job, result: JobOutcome) -> None:
        self.outcomes[task.key] = result
        if not result.error:
            result.elsewhere = not Path(result.result.checkpoint or ".").exists()
            result.save(self.get_path(task))

    def derive_outcomes(self, jobs: Sequence[Job]) -> None:
        """Store outcomes for `jobs` by copying those of runs that differ only by extra metrics."""
        stored_paths = defaultdict(list)
        for path in sorted(self.output_directory.glob("runs/*.npz")):
            stored_paths[path.name[:TRAINING_KEY_LENGTH]].append(path)
        for job in jobs:
            if self.get_path(job).exists():
                continue
            for stored in filter(None, map(JobOutcome.load, stored_paths[job.training_key])):
                outcome = job.select_metrics(stored)
                if outcome:
                    outcome.save(self.get_path(job))
                    break


def _group_jobs(jobs: Sequence[Job]) -> list[_Group]:
    """Put jobs that can share a fit into one batch, and batches that share an SVD into one group.

    A group is sorted by descending rank, so that later batches truncate the SVD of the first one.
    """
    groups: defaultdict[str, dict[Hashable, _Batch]] = defaultdict(dict)
    for job in jobs:
        variable_keys = {"rank", "beta_tilde"} if worker.has_spectrum(job) else set()
        batch_key: Hashable = job.key
        if worker.can_reuse_fit(job):
            variable_keys.add("novelty_price")
            batch_key = job.settings.get("rank"), job.settings.get("beta_tilde")
        elif worker.can_reuse_scores(job):
            batch_key = job.settings["rank"]
        fixed_settings = {
            key: value for key, value in job.settings.items() if key not in variable_keys
        }
        group_key = repr((sorted(fixed_settings.items()), job.splits))
        groups[group_key].setdefault(batch_key, []).append(job)
    return [sorted(group.values(), key=_get_svd_rank, reverse=True) for group in groups.values()]


def _get_svd_rank(batch: _Batch) -> int:
    rank = batch[0].settings.get("rank")
    return rank if worker.has_spectrum(batch[0]) and isinstance(rank, int) else 0


def _run_group(group: _Group, output_directory: Path) -> list[JobOutcome]:
    """Run a group in a worker, and return the outcome of each job.

    The worker saves the outcomes of each batch at once, so that they survive if a later batch
    crashes the process. Those of the last batch are only returned, for the client to save.
    """
    store = _OutcomeStore(output_directory)
    outcomes = []
    for batch in group:
        if all(map(store.is_finished, batch)):
            outcomes += [store.outcomes[job.key] for job in batch]
            continue
        for job, outcome in zip(batch, worker.run_jobs(batch, output_directory), strict=True):
            outcomes.append(outcome)
            if batch is not group[-1]:
                store.save_result(job, outcome)
    return outcomes


class _ProgressTracker:
    """Counts the jobs of an experiment, and estimates the remaining time.

    A pending job is expected to take the mean time of the finished jobs with the same dataset and
    model, or else with the same model, or else of all finished jobs.

    Attributes:
        left: The number of pending jobs by (dataset, model label).
    """

    def __init__(self, worker_count: int) -> None:
        self.left: Counter[tuple[str, str]] = Counter()
        self._worker_count = worker_count
        self._finished_count = 0
        # Keyed by (dataset, label), by (label,), and by () for all jobs.
        self._durations: defaultdict[tuple[str, ...], list[float]] = defaultdict(list)

    def ensure_pending(self, jobs: Iterable[Job]) -> None:
        """Raise each pending count to at least the number of `jobs` with that dataset and label."""
        self.left |= Counter((job.dataset, job.label) for job in jobs)

    def add_pending(self, jobs: Iterable[Job]) -> None:
        """Add jobs that will run later to the pending counts."""
        self.left += Counter((job.dataset, job.label) for job in jobs)

    def record_completion(self, job: Job, seconds: float) -> None:
        """Count a job as finished. A duration of 0 means unknown."""
        self.left -= Counter([(job.dataset, job.label)])
        self._finished_count += 1
        if seconds:
            for key in ((job.dataset, job.label), (job.label,), ()):
                self._durations[key].append(seconds)

    def format_status(self) -> str:
        """Return text such as "[3/12, about 01:30 left]"."""
        durations = self._durations
        total_seconds = sum(
            count * fmean(durations[dataset, label] or durations[label,] or durations[()] or [0])
            for (dataset, label), count in self.left.items()
        )
        seconds = total_seconds / self._worker_count
        estimate = f", about {tqdm.format_interval(seconds)} left" if seconds >= 1 else ""
        return f"[{self._finished_count}/{self._finished_count + self.left.total()}{estimate}]"


class JobRunner(ExitStack):
    """A context manager that locks an experiment's output directory and runs its jobs.

    Args:
        plan: Selects the workers, and the directory whose subdirectory `runs` stores the outcomes.
        example_job: Any of the jobs. Its `use_gpu` and `gpu_id` select the GPUs of local processes.

    Attributes:
        worker_count: The number of jobs that can run at a time.
        progress: The progress of the experiment.
    """

    def __init__(self, plan: Plan, example_job: Job) -> None:
        super().__init__()
        self.output_directory = Path(plan.out).absolute()
        require_writable(self.output_directory / "runs" / "run.npz")
        uses_gpu = example_job.settings["use_gpu"] and torch.cuda.is_available()
        gpu_ids = example_job.process_settings["gpu_id"].split(",") if uses_gpu else []
        self._executor = create_executor(plan.jobs, plan.scheduler, gpu_ids)
        self.worker_count = self._executor.worker_count if self._executor else 1
        self.progress = _ProgressTracker(self.worker_count)
        # If locking fails, the callback runs now. Otherwise `pop_all` defers it to `__exit__`.
        with ExitStack() as cleanup:
            cleanup.callback(self._executor.close if self._executor else worker.clear_caches)
            cleanup.enter_context(lock_directory(self.output_directory))
            self.push(cleanup.pop_all())

    def run(self, jobs: Sequence[Job]) -> list[FinishedJob]:
        """Return each job with its outcome. Only jobs without a stored outcome are run."""
        store = _OutcomeStore(self.output_directory)
        store.derive_outcomes(jobs)
        self.progress.ensure_pending(jobs)

        def run_missing_jobs(missing_jobs: list[Job]) -> Iterator[tuple[Job, JobOutcome]]:
            missing_ids = set(map(id, missing_jobs))
            for job in jobs:
                if id(job) not in missing_ids:  # It is finished, or a duplicate.
                    self.progress.record_completion(
                        job, store.outcomes.get(job.key, JobOutcome()).seconds
                    )
            for job, outcome in self._run_groups(_group_jobs(missing_jobs), store):
                yield job, outcome
                self._report_outcome(job, outcome)

        store.run_missing_tasks(jobs, run_missing_jobs)
        return [FinishedJob(job, store.outcomes[job.key]) for job in jobs]

    def _run_groups(
        self, groups: list[_Group], store: _OutcomeStore
    ) -> Iterator[tuple[Job, JobOutcome]]:
        if not self._executor:
            for batch in chain.from_iterable(groups):
                yield from zip(batch, worker.run_jobs(batch, self.output_directory), strict=True)
            return
        for index, future in self._executor.map(
            partial(_run_group, output_directory=self.output_directory), groups
        ):
            jobs = list(chain.from_iterable(groups[index]))
            try:
                outcomes = future.result()
            except Exception as error:  # Keep the outcomes that the worker saved before it failed.
                failure = JobOutcome(error=describe_error(error))
                outcomes = [
                    store.outcomes[job.key] if store.is_finished(job) else failure for job in jobs
                ]
            yield from zip(jobs, outcomes, strict=True)

    def _report_outcome(self, job: Job, outcome: JobOutcome) -> None:
        self.progress.record_completion(job, outcome.seconds)
        counter = self.progress.format_status()
        if outcome.error:
            logger.error("%s %s failed: %s", counter, job, outcome.error)
            logger.debug("%s", outcome.traceback)
        else:
            status = "pruned" if outcome.pruned else "done"
            logger.info("%s %s: %s in %.1f s", counter, job, status, outcome.seconds)
