import gc
import sys

from shapeform.cli import main

_GC_THRESHOLD = 200_000  # allocations between collections; the default is 700


def run_process() -> int:
    """Run `main` as a whole process, and return the exit status.

    The garbage collector would spend a quarter of a small fit's time traversing imported modules,
    while they load and again at exit.
    """
    gc.set_threshold(_GC_THRESHOLD)
    status = main()
    gc.freeze()
    return status


if __name__ == "__main__":
    sys.exit(run_process())
