"""Progress bars."""

from collections.abc import Iterable

from tqdm import tqdm


def track_progress[Step](
    steps: Iterable[Step], description: str, total: int | None, show_progress: bool = True
) -> Iterable[Step]:
    """Wrap `steps` in a progress bar, which appears after 0.5 seconds if stderr is a terminal.

    Args:
        steps: The elements to yield.
        description: The label of the bar.
        total: The number of elements, if it is known.
        show_progress: False disables the bar.
    """
    disable = None if show_progress else True  # With None, tqdm tests for a terminal.
    return tqdm(steps, description, total, leave=False, delay=0.5, disable=disable)
