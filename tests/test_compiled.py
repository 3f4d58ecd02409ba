"""The compilation cache tolerates corrupt files and read-only directories."""

import runpy
import sys
import tempfile
from types import ModuleType

import numba
import pytest

from shapeform.compiled import compile_kernel


@pytest.fixture
def function(tmp_path, monkeypatch):
    """A function whose cache in ``tmp_path/__pycache__`` is warm."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user"))
    monkeypatch.setitem(sys.modules, "kernel", ModuleType("kernel"))
    source = tmp_path / "kernel.py"
    source.write_text("def double(x):\n    return 2 * x\n")
    function = runpy.run_path(str(source), run_name="kernel")["double"]
    assert count_compilations(function) == 1
    return function


def count_compilations(function):
    dispatcher = compile_kernel(function)
    assert dispatcher(21) == function(21)
    return dispatcher.stats.cache_misses.total()


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("byte_count", [0, 40])
def test_a_truncated_cache_file_is_rebuilt(function, tmp_path, suffix, byte_count):
    (path,) = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(path.read_bytes()[:byte_count])
    assert count_compilations(function) == 1
    assert count_compilations(function) == 0


@pytest.mark.parametrize("has_user_cache", [False, True])
def test_a_read_only_cache_is_read(function, monkeypatch, has_user_cache):
    create_file = tempfile.TemporaryFile

    def deny_write(dir):  # numba's check for write access; file modes do not restrict root
        if has_user_cache and not dir.endswith("__pycache__"):
            return create_file(dir=dir)
        raise PermissionError(dir)

    monkeypatch.setattr(tempfile, "TemporaryFile", deny_write)
    assert count_compilations(function) == 0
    assert compile_kernel(function)(0.25) == function(0.25)  # a signature that is not cached
