"""Ctrl-C in a Python program is KeyboardInterrupt, wherever it arrives."""

import subprocess
import sys

INTERRUPT_IN_KERNEL = """
import ctypes, signal, sys, threading
import numpy as np
from sysuq_ros.core.jit import jit

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with SIGINT ignored
send_signal = ctypes.CDLL(None).pthread_kill
send_signal.argtypes, send_signal.restype = [ctypes.c_ulong, ctypes.c_int], ctypes.c_int
main_thread = threading.get_ident()

@jit
def return_arrays(send_signal, thread, signal_number, values):
    send_signal(thread, signal_number)
    return values, values[1:]

def interrupt_in_llvm(frame, event, _):
    if frame.f_code.co_name == "_raw_object_cache_notify" and not has_interrupted.is_set():
        has_interrupted.set()
        send_signal(main_thread, signal.SIGINT)

def count_interrupts(signal_number, values):
    try:
        return_arrays(send_signal, main_thread, signal_number, values)
        sum(range(2))  # Python runs a pending handler here at the latest
    except KeyboardInterrupt:
        return 1
    return 0

first_call, later_call = (count_interrupts(2, np.zeros(2)) for _ in range(2))
has_interrupted = threading.Event()
sys.setprofile(interrupt_in_llvm)
threading.setprofile(interrupt_in_llvm)
print(first_call, later_call, count_interrupts(0, np.zeros(2, np.int8)))
"""


def test_interrupt_in_first_call_later_call_and_compilation_is_keyboard_interrupt(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    (script_path := tmp_path / "script.py").write_text(INTERRUPT_IN_KERNEL)
    result = subprocess.run([sys.executable, script_path], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout, result.stderr) == (0, "1 1 1\n", "")
