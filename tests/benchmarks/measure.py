"""Timing and reporting for the benchmarks."""

import multiprocessing
import statistics
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import shapeform as sf


def measure_time(call, repeats=5):
    """The median seconds of a call, and its last result."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = call()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds), result


def report(name, text, meets_target=None):
    verdict = {None: "", True: "  [target met]", False: "  [TARGET MISSED]"}
    print(
        f"{name:46} {text}{verdict[meets_target if meets_target is None else bool(meets_target)]}",
        flush=True,
    )


def report_speedup(name, seconds, peer_seconds, peer, target_speedup):
    text = f"{seconds:.4f} s; {peer} {peer_seconds:.3f} s; "
    text += f"{peer_seconds / seconds:.1f}x (target {target_speedup}x)"
    report(name, text, peer_seconds / seconds >= target_speedup)


def run_r_script(script, frame, *arguments):
    """Return the numbers that ``script`` prints, given the path of ``frame`` and ``arguments``."""
    with tempfile.TemporaryDirectory() as directory:
        script_path, data_path = Path(directory, "fit.R"), Path(directory, "samples.csv")
        script_path.write_text(script)
        frame.to_csv(data_path)
        command = ["Rscript", script_path, data_path, *arguments]
        output = subprocess.run(command, capture_output=True, check=True).stdout
    return list(map(float, output.split()))


def measure_in_subprocess(formula, make_data, *arguments, summary=False, **options):
    """Fit ``make(*arguments)`` in a new process: seconds, peak MB above the frame, and peak MB."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_fit, formula, make_data, arguments, summary, options).result()


def _fit(formula, make_data, arguments, summary, options):
    import psutil

    def run_fit(formula, data, **options):
        res = sf.fit(formula, data, **options)
        return str(res.summary()) if summary else res

    warmup_data = dict(zip("xzy", np.random.default_rng(0).random((3, 70_000 if summary else 20))))
    run_fit("y ~ tc(x, z)", warmup_data)  # imports, and compiled loops
    del warmup_data
    data, process, done = make_data(*arguments), psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def poll_memory():
        while not done.wait(0.01):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=poll_memory, daemon=True).start()
    seconds, _ = measure_time(lambda: run_fit(formula, data, **options), 1)
    done.set()
    return seconds, (max(sizes) - sizes[0]) / 1e6, max(sizes) / 1e6
