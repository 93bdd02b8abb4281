"""Compare tensors, and select the number of threads that computes them."""

from contextlib import contextmanager

import torch


def assert_relatively_close(actual, expected, tolerance):
    """Assert that the largest error is within `tolerance` of the largest expected magnitude."""
    assert (actual - expected).abs().max() <= tolerance * expected.abs().max()


@contextmanager
def use_threads(thread_count):
    """Set torch's thread count inside the context."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)
