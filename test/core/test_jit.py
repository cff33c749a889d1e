import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

SOURCES = {
    "probe_constants": "FACTOR = 2",
    "probe_callee": "from sysuq_ros.probe_constants import FACTOR\n@jit\ndef scale(x):\n    return FACTOR * x + 0",
    "probe_caller": "from sysuq_ros.probe_callee import scale\n@jit\ndef run(x):\n    return scale(x)",
}
PROGRAM = (
    "import sys, sysuq_ros; sysuq_ros.__path__.append(sys.argv[1]); from sysuq_ros.probe_caller import run;"
    "print(run(10), 'cached' if run.stats.cache_hits else 'compiled')"
)


def write_module(directory, name, source):
    (directory / f"{name}.py").write_text(f"from sysuq_ros.core.jit import jit\n{source}\n")


def run_kernel(directory):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    environment["NUMBA_CACHE_DIR"] = str(directory / "cache")
    return subprocess.check_output([sys.executable, "-B", "-c", PROGRAM, directory], env=environment, text=True)


def test_kernel_cache_is_invalidated_only_by_changed_dependencies(tmp_path):
    for name, source in SOURCES.items():
        write_module(tmp_path, name, source)
    assert run_kernel(tmp_path) == "20 compiled\n"
    assert run_kernel(tmp_path) == "20 cached\n"
    write_module(tmp_path, "probe_constants", "FACTOR = 3")
    assert run_kernel(tmp_path) == "30 compiled\n"
    write_module(tmp_path, "probe_callee", SOURCES["probe_callee"].replace("+ 0", "+ 1"))
    assert run_kernel(tmp_path) == "31 compiled\n"


def test_corrupt_kernel_cache_is_rebuilt(tmp_path):
    for name, source in SOURCES.items():
        write_module(tmp_path, name, source)
    run_kernel(tmp_path)
    for pattern, corrupt in [
        ("*.nb[ic]", lambda content: b""),
        ("*.nbi", lambda content: content[: len(content) // 2]),
        ("*.nbc", lambda content: content[:300] + bytes(300) + content[600:]),  # in the machine code
    ]:
        for path in tmp_path.rglob(pattern):
            path.write_bytes(corrupt(path.read_bytes()))
        assert run_kernel(tmp_path) == "20 compiled\n"
    assert run_kernel(tmp_path) == "20 cached\n"


def test_cached_kernel_returns_records_after_its_caller_was_loaded(tmp_path):
    source = """
import numpy as np
RECORD = np.dtype([("x", np.float64)])
@jit
def run(count):
    return np.empty(count // 10, RECORD)[:0]
@jit
def count_records(count):
    return len(run(count))
"""
    write_module(tmp_path, "probe_callee", source)
    write_module(tmp_path, "probe_caller", "from sysuq_ros.probe_callee import count_records, run\ncount_records(10)")
    assert run_kernel(tmp_path) == "[] compiled\n"
    assert run_kernel(tmp_path) == "[] cached\n"


def test_concurrent_processes_compile_kernel_once(tmp_path):
    # A compilation types the kernel's call of `record_compilation` once, and loading from the cache does not.
    source = f"""
from numba.extending import overload
def record_compilation(): ...
@overload(record_compilation)
def _():
    with open({str(tmp_path / "compilations")!r}, "a") as file:
        print(__import__("os").getpid(), file=file)
    return lambda: None
@jit
def run(x):
    record_compilation()
    return 2 * x
"""
    write_module(tmp_path, "probe_caller", source)
    with ThreadPoolExecutor() as pool:
        assert [output.split()[0] for output in pool.map(run_kernel, [tmp_path] * 2)] == ["20", "20"]
    assert len(set((tmp_path / "compilations").read_text().split())) == 1
