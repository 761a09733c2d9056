import errno
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numba
import pytest
from numba.core.caching import IndexDataCacheFile

import chunkseg

KERNEL_SOURCE = """
from chunkseg.jit import compile_kernel

@compile_kernel()
def halve(value):
    return value / 2
"""


@pytest.fixture
def kernel_path(tmp_path, monkeypatch):
    """A module with one kernel, in an installation of its own, for a user with an empty cache directory."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    for name in "HOME", "XDG_CACHE_HOME":
        monkeypatch.setenv(name, str(tmp_path / "home"))
    (path := tmp_path / "installation" / "kernels.py").parent.mkdir()
    path.write_text(KERNEL_SOURCE)
    return path


def import_kernel(path):
    """Return a new instance of the kernel, which shares only the on-disk cache with earlier ones."""
    return runpy.run_path(str(path), run_name="__main__")["halve"]


def count_cache_hits(kernel):
    return kernel.stats.cache_hits.total()


def run_kernel_on_cpu(path, cpu_name):
    """Call the kernel in a process that compiles for `cpu_name`, and return its number of cache hits."""
    environment = os.environ | {
        "NUMBA_CPU_NAME": cpu_name,
        "PYTHONPATH": str(Path(chunkseg.__file__).parents[1]),
    }
    script = "from kernels import halve; assert halve(3) == 1.5; print(halve.stats.cache_hits.total())"
    return int(subprocess.check_output([sys.executable, "-c", script], cwd=path.parent, env=environment))


def read_cache_files(directory):
    return {path.name: path.read_bytes() for path in directory.rglob("*.nb?")}


def test_different_cpus_never_write_same_cache_file(kernel_path):
    """Each node starts from an empty cache, as both do in a race. Their files are then merged."""
    cache_directory = kernel_path.parent / "__pycache__"
    assert import_kernel(kernel_path)(3) == 1.5
    host_files = read_cache_files(cache_directory)
    for name in host_files:
        (cache_directory / name).unlink()
    assert run_kernel_on_cpu(kernel_path, "generic") == 0
    generic_files = read_cache_files(cache_directory)
    assert host_files and generic_files and not host_files.keys() & generic_files.keys()

    for name, contents in host_files.items():
        (cache_directory / name).write_bytes(contents)
    assert run_kernel_on_cpu(kernel_path, "generic") == 1
    kernel = import_kernel(kernel_path)
    assert kernel(3) == 1.5 and count_cache_hits(kernel) == 1


def test_interleaved_writers_do_not_exchange_machine_code(kernel_path, monkeypatch):
    save_index = IndexDataCacheFile._save_index

    def save_index_after_other_writer(cache_file, overloads):
        monkeypatch.setattr(IndexDataCacheFile, "_save_index", save_index)
        import_kernel(kernel_path)(3.5)
        save_index(cache_file, overloads)

    monkeypatch.setattr(IndexDataCacheFile, "_save_index", save_index_after_other_writer)
    import_kernel(kernel_path)(3)
    kernel = import_kernel(kernel_path)
    assert (kernel(3), kernel(3.5)) == (1.5, 1.75)
    assert count_cache_hits(kernel) == 2


def test_edited_kernel_is_recompiled(kernel_path):
    assert import_kernel(kernel_path)(8) == 4
    kernel_path.write_text(KERNEL_SOURCE.replace("/ 2", "/ 16"))
    assert import_kernel(kernel_path)(8) == 0.5


@pytest.mark.skipif(sys.platform == "win32", reason="the user's cache directory cannot be redirected")
def test_read_only_installation_caches_in_user_directory(kernel_path, tmp_path):
    (kernel_path.parent / "__pycache__").touch()  # a file blocks the directory even for root, unlike a mode
    assert import_kernel(kernel_path)(3) == 1.5
    assert read_cache_files(tmp_path / "home")
    kernel = import_kernel(kernel_path)
    assert kernel(3) == 1.5 and count_cache_hits(kernel) == 1


def test_kernel_runs_without_any_writable_directory(kernel_path, tmp_path):
    (kernel_path.parent / "__pycache__").touch()
    (tmp_path / "home").touch()
    assert import_kernel(kernel_path)(3) == 1.5


@pytest.mark.parametrize(("method_name", "error_number"), [("load", errno.EACCES), ("save", errno.ENOSPC)])
def test_kernel_runs_despite_cache_io_error(kernel_path, monkeypatch, method_name, error_number):
    def raise_error(*arguments):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(IndexDataCacheFile, method_name, raise_error)
    assert import_kernel(kernel_path)(3) == 1.5
