"""Keep Ctrl-C a KeyboardInterrupt in programs that call compiled kernels.

Python runs a signal handler in the next Python code of the main thread. If numba or LLVM has called that code, the
KeyboardInterrupt is lost, becomes SystemError or crashes the process. So no such callback may run in the main thread.
Replacing the signal handler would also do it, but would displace the one that rclpy, asyncio or Jupyter has installed.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

from numba.core import serialize

# A kernel calls this for the type of each array that it returns. `cache` is written in C, so a hit runs no Python code.
serialize._numba_unpickle = cache(serialize._numba_unpickle)


def offload_first_calls(dispatcher: Any) -> None:
    """Make the numba `dispatcher` load or compile each new signature, and call it once, outside the main thread."""
    compile_kernel = dispatcher._compile_for_args
    # numba calls what this hook returns with the same arguments.
    dispatcher._compile_for_args = lambda *_: partial(_compile_and_call, compile_kernel)


def _compile_and_call(compile_kernel: Callable[..., Callable[..., Any]], *arguments: Any) -> Any:
    if threading.current_thread() is not threading.main_thread():
        return compile_kernel(*arguments)(*arguments)
    pool = ThreadPoolExecutor(1)
    try:
        kernel = pool.submit(compile_kernel, *arguments).result()
    except BaseException:
        pool.shutdown(wait=False)  # an interrupted compilation finishes in the background, and fills the cache
        raise
    with pool:  # the kernel may write to its arguments, so even an interrupt waits for it
        return pool.submit(kernel, *arguments).result()
