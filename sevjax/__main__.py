"""Runs the `sevjax` command as `python -m sevjax`."""

import sys

from sevjax.cli import main

if __name__ == "__main__":
    sys.exit(main())
