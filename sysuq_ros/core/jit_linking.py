"""Optimize and generate machine code once for each kernel that Python calls, and not again for each of its callees.

numba builds a CPython wrapper, optimized IR and machine code for every function, and then links the IR into each
caller, which optimizes and generates it again. Here every function is compiled to IR only. A call from Python adds a
wrapper to that IR, and only this library becomes machine code.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from functools import cache
from types import SimpleNamespace
from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.environment import Environment


def compile_through_ir(dispatcher: Any, create_ir_dispatcher: Callable[[], Any]) -> None:
    """Make the numba `dispatcher` take its IR from `create_ir_dispatcher()`, and resolve other kernels' calls to it.

    `create_ir_dispatcher` returns a dispatcher of the same function that has no wrappers and no disk cache.
    """
    get_ir_dispatcher = cache(create_ir_dispatcher)
    dispatcher.get_call_template = lambda *arguments: get_ir_dispatcher().get_call_template(*arguments)
    dispatcher.get_overload = lambda signature: get_ir_dispatcher().get_overload(signature)
    dispatcher._compiler.compile = lambda types, _: _compile_entry_point(get_ir_dispatcher(), tuple(types))


def _compile_entry_point(ir_dispatcher: Any, argument_types: tuple[Any, ...]) -> Any:
    """Return numba's CompileResult for `argument_types`, with a wrapper that releases the GIL."""
    with _generate_ir_only(ir_dispatcher.targetctx):
        ir_dispatcher.compile(argument_types)
    result = ir_dispatcher.overloads[argument_types]
    context, descriptor = result.target_context, copy(result.fndesc)
    # The wrapper's constants need their own environment: cached callers restore the function's, which has none.
    descriptor.env_name += "_wrapper"
    environment = Environment.from_fndesc(descriptor)
    library = context.codegen().create_library(descriptor.qualname)
    library.enable_object_caching()
    library.add_linking_library(result.library)
    with context.push_code_library(library):
        context.create_cpython_wrapper(library, descriptor, environment, result.call_helper, release_gil=True)
    entry_point = context.get_executable(library, descriptor, environment)
    return result._replace(
        library=library, fndesc=descriptor, environment=environment, entry_point=entry_point, metadata={}
    )


@contextmanager
def _generate_ir_only(target_context: Any) -> Iterator[None]:
    """Make numba create `_IrLibrary` objects. Its compiler lock is held, so no other thread's code is affected."""
    target_context.refresh()  # compiles numba's runtime, which needs machine code
    codegen = target_context.codegen()
    codegen._library_class = _IrLibrary
    codegen.set_env = lambda *_: None  # it would write to a global variable of the machine code
    was_collecting = gc.isenabled()
    gc.disable()  # the compiler's many long-lived objects would be traversed repeatedly
    try:
        yield
    finally:
        del codegen._library_class, codegen.set_env
        if was_collecting:
            gc.enable()


class _IrLibrary(JITCodeLibrary):  # type: ignore[misc]
    """The IR of one function and its callees, which can only be linked into another library."""

    def _optimize_functions(self, module: Any) -> None:
        """Simplify the bodies in `module`. numba would also run a pipeline on each declaration and C wrapper."""
        module.data_layout = self._codegen._data_layout
        bodies = [item for item in module.functions if not (item.is_declaration or item.name.startswith("cfunc."))]
        super()._optimize_functions(SimpleNamespace(functions=bodies))

    def _optimize_final_module(self) -> None:
        """Leave it to the library that links this one."""

    def _finalize_final_module(self) -> None:
        self._finalized = True
