"""The entry point of the `chunkseg` process."""

import gc
import sys

from chunkseg.cli import main


def run() -> None:
    """Run the command line with settings that suit a process of its own, and exit."""
    # The imported libraries hold about a million objects, which each full collection traverses.
    gc.set_threshold(20_000, 20, 100)
    exit_status = main()
    gc.freeze()
    sys.exit(exit_status)


if __name__ == "__main__":
    run()
