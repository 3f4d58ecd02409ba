"""Run the benchmarks: all of them, those of one file (``fits``), or one (``fits.flagship``)."""

import os
import platform
import sys
from importlib import import_module
from pathlib import Path

if __name__ == "__main__":
    files = sorted(p.stem for p in Path(__file__).parent.glob("[a-z]*.py") if p.stem != "measure")
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    for selector in sys.argv[1:] or files:
        file, _, benchmark_name = selector.partition(".")
        for name, function in list(vars(import_module(f"tests.benchmarks.{file}")).items()):
            if name.startswith("bench_") and benchmark_name in ("", name.removeprefix("bench_")):
                print(f"\n## {file}.{name.removeprefix('bench_')}: {function.__doc__}", flush=True)
                function()
