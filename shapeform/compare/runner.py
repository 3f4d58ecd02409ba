"""Run a study's splits in parallel, and checkpoint each completed split."""

import io
import json
import os
import warnings
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

import pandas as pd
from tqdm import tqdm

from shapeform.compare import config as configuration
from shapeform.compare.study import Study
from shapeform.compare.task import ComparisonTask, Record
from shapeform.errors import ConfigError, DataError, import_optional


def compare(
    config: str | os.PathLike[str] | Mapping[str, Any],
    data: Any = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    checkpoints: str | os.PathLike[str] | None = None,
) -> Study:
    """Compare models on held-out rows.

    Parameters
    ----------
    config : path or dict
        A TOML file, the same as a dict, or just a dict of formulas by name. In a dict, a model can
        also be a scikit-learn estimator, which is cloned for each split.
    data : DataFrame, optional
        The data, if the config names no source.
    jobs : int, optional
        Worker processes; all cores by default. Scores are the same for any number.
    scheduler : str, optional
        The address of a Dask scheduler to run on instead.
    checkpoints : path, optional
        A directory for completed splits, so that an interrupted study resumes. The checkpoint
        file is removed when the study completes.

    Examples
    --------
    >>> data = {"x": range(40), "y": [x**0.5 for x in range(40)]}
    >>> study = compare({"line": "y ~ x", "curve": "y ~ tc(x)"}, data=data, jobs=1)
    >>> study.summary().index[0]
    'curve'
    """
    if jobs is not None and (scheduler or not isinstance(jobs, int) or jobs < 1):
        raise ConfigError("jobs must be 1 or more, and cannot be combined with a scheduler")
    task = ComparisonTask.from_config(*configuration.load_config(config), data)
    with _open_checkpoint(checkpoints, task) as (completed, checkpoint_file):
        pending = [split for split in range(len(task.splits)) if split not in completed]
        results = (
            _run_on_dask(task, pending, scheduler)
            if scheduler
            else _run_locally(task, pending, jobs)
        )
        bar = tqdm(total=len(task.splits), initial=len(completed), unit=" splits", disable=None)
        with bar, closing(results):
            for records in results:
                completed[records[0]["split"]] = records
                print(json.dumps(records), file=checkpoint_file, flush=True)
                bar.update()
    scores = [record for split in sorted(completed) for record in completed[split]]
    return Study(task, pd.DataFrame(scores))


def _run_locally(
    task: ComparisonTask, pending: list[int], jobs: int | None
) -> Generator[list[Record], None, None]:
    from joblib import Parallel, cpu_count, delayed, parallel_config

    with parallel_config("loky", inner_max_num_threads=1), warnings.catch_warnings():
        # joblib warns about the tasks that Ctrl-C cancels.
        warnings.filterwarnings("ignore", ".*tasks", UserWarning, "joblib")
        worker_count = max(1, min(jobs or cpu_count(), len(pending)))
        parallel = Parallel(worker_count, return_as="generator_unordered")
        yield from parallel(delayed(task.score_split)(split) for split in pending)


def _run_on_dask(
    task: ComparisonTask, pending: list[int], address: str
) -> Generator[list[Record], None, None]:
    distributed = import_optional("distributed", "dask")
    try:
        client = distributed.Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot reach a Dask scheduler at {address}: {error}") from None
    with client, warnings.catch_warnings():
        # Scattered data are lost if their worker exits; the scheduler can rerun a task.
        warnings.filterwarnings("ignore", "Sending large graph", UserWarning)
        remote = client.submit(lambda: task, pure=False)
        futures = [
            client.submit(ComparisonTask.score_split, remote, split, pure=False)
            for split in pending
        ]
        try:
            for future in distributed.as_completed(futures, loop=client.loop):
                yield future.result()
        except distributed.KilledWorker:
            raise ConfigError(
                f"a split ended every Dask worker at {address} that tried it; they may need more "
                "memory"
            ) from None
        except (CancelledError, OSError) as error:
            raise ConfigError(
                f"the Dask scheduler at {address} stopped or dropped the study; run it again"
            ) from error


@contextmanager
def _open_checkpoint(
    directory: str | os.PathLike[str] | None, task: ComparisonTask
) -> Iterator[tuple[dict[int, list[Record]], TextIO]]:
    """Yield the completed splits' records, and a file to append to, named by ``task``'s hash."""
    completed: dict[int, list[Record]] = {}
    if directory is None:
        yield completed, io.StringIO()
        return
    path = Path(directory) / f".scores-{task.compute_fingerprint()}.jsonl"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a+", encoding="ascii", errors="replace")
    except OSError as error:
        raise DataError(f"cannot write in {directory}: {error.strerror}") from None
    with file:
        file.seek(0)
        for line in file:
            with suppress(ValueError):  # a killed process can truncate the last line
                records = json.loads(line)
                completed[records[0]["split"]] = records
        print(file=file)
        yield completed, file
    path.unlink(missing_ok=True)
