"""Speed and memory benchmarks against baselines: `python -m benchmarks --help`."""
