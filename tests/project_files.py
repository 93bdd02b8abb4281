"""Files of the project that the tests read."""

from pathlib import Path

PROJECT_ROOT = Path(__file__).resolve().parents[1]


def write_custom_module(extra_code=""):
    """Write mine.py, which contains the example of docs/extending.md followed by `extra_code`.

    The example defines the model `Halved` (BPR with a `penalty` on popular items) and the metric
    `Rare` (the fraction of recommended items that have few users).
    """
    manual = (PROJECT_ROOT / "docs/extending.md").read_text()
    Path("mine.py").write_text(manual.split("```python\n")[1].partition("```")[0] + extra_code)
