"""Runs the `nnrt` command as `python -m nnrt`."""

import sys

from nnrt.cli import main

if __name__ == "__main__":
    sys.exit(main())
