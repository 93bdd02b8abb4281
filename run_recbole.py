"""RecBole's `run_recbole.py` with the plugin loaded; equivalent to `recbole-spectral run`."""

import sys

from recbole_spectral.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["run", *sys.argv[1:]]))
