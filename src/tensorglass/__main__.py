"""`python -m tensorglass` is the `tensorglass` command."""

import sys

from tensorglass.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
