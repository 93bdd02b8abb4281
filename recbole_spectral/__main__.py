"""The entry point of `python -m recbole_spectral`."""

from recbole_spectral.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
