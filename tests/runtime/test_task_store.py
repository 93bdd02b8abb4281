"""A task store runs each unfinished task once."""

import pytest

from recbole_spectral.runtime.shards import ShardStore


@pytest.fixture
def store(tmp_path):
    return ShardStore(tmp_path, ".txt", lambda text, path: path.write_text(text))


def test_interrupted_run_resumes_with_distinct_missing_tasks(store):
    def fail_after_first_task(tasks):
        yield tasks[0], "first run"
        raise OSError("interrupted")

    requested_tasks = []

    def run_all_tasks(tasks):
        requested_tasks.extend(tasks)
        return [(task, "second run") for task in reversed(tasks)]

    with pytest.raises(OSError, match="interrupted"):
        store.run_missing_tasks([0, 1, 2], fail_after_first_task)
    store.run_missing_tasks([0, 1, 2, 1], run_all_tasks)

    assert requested_tasks == [1, 2]
    results = [store.get_path(task).read_text() for task in range(3)]
    assert results == ["first run", "second run", "second run"]
