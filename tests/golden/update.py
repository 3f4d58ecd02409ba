"""Rewrite the golden masters after an intended change, and list the cases that moved."""

import json
from pathlib import Path

import numpy as np

from tests.golden.cases import CASES, compute_figures

EXPECTED_PATH = Path(__file__).with_name("expected.jsonl")
TOLERANCE = 1e-6


def load_expected():
    return dict(map(json.loads, EXPECTED_PATH.read_text("utf-8").splitlines()))


def find_changed_figures(actual, expected):
    def is_close(name):
        first, second = actual.get(name, []), expected.get(name, [])
        same_length = len(first) == len(second)
        return same_length and np.allclose(first, second, TOLERANCE, TOLERANCE, equal_nan=True)

    return [name for name in actual | expected if not is_close(name)]


def main():
    expected, lines = load_expected(), []
    for label in CASES:
        figures = compute_figures(label)
        if changed := find_changed_figures(figures, expected.get(label, {})):
            print(f"{label}: {', '.join(changed)}")
            expected[label] = {
                name: [float(f"{value:.10g}") for value in values]
                for name, values in figures.items()
            }
        lines.append(json.dumps([label, expected[label]]) + "\n")
    EXPECTED_PATH.write_text("".join(lines), "utf-8")


if __name__ == "__main__":
    main()
