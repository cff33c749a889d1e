import subprocess
import sys

from support.manual import REPOSITORY_ROOT

# A signature that is in memory after `compile` is in the cache. This holds whether or not the cache was empty.
LIST_NEW_SIGNATURES = """
import gc, sys
import sysuq_ros
from sysuq_ros.cli.main import app

def list_signatures():
    dispatchers = [value for value in gc.get_objects() if type(value).__name__ == "CPUDispatcher"]
    kernels = [kernel for kernel in dispatchers if kernel.__module__.startswith("sysuq_ros")]
    return {(kernel.__name__, signature) for kernel in kernels for signature in kernel.signatures}

app(["compile"], standalone_mode=False)
compiled = list_signatures()
sysuq_ros.evaluate(sys.argv[1:], end=5).save("out")
app(["track", sys.argv[1], "-o", "tracks.mcap"], standalone_mode=False)
print(len(compiled) > 50, sorted(name for name, _ in list_signatures() - compiled))
"""


def test_compile_covers_signatures_of_other_inputs(tmp_path):
    command = [sys.executable, "-c", LIST_NEW_SIGNATURES, *sorted(REPOSITORY_ROOT.glob("bags/*/"))]
    stdout = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert stdout.startswith("The kernels are compiled")
    assert stdout.splitlines()[-1] == "True []"


def test_compile_rejects_unwritable_cache(sysuq, monkeypatch):
    monkeypatch.setattr("sysuq_ros.core.jit.IS_CACHE_WRITABLE", False)
    sysuq("compile", error="NUMBA_CACHE_DIR")
