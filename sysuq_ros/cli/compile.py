"""`sysuq compile`."""

from contextlib import redirect_stderr, redirect_stdout
from io import StringIO

from typer import Context

from sysuq_ros.cli.console import show_progress
from sysuq_ros.core.errors import InputError


def compile_kernels(context: Context) -> None:
    """Compile every kernel now, so that no later command or node does. Run it again after an upgrade."""
    from sysuq_ros.cli.compile_workloads import PYTHON_WORKLOADS, prepare_command_lines
    from sysuq_ros.core import jit
    from sysuq_ros.core.jit_processes import request_background_compilation

    if not jit.IS_CACHE_WRITABLE:
        raise InputError(f"{jit.CACHE_ROOT} is not writable: set NUMBA_CACHE_DIR to a directory that is")
    request_background_compilation(*PYTHON_WORKLOADS)
    root_command = context.find_root().command
    with show_progress() as progress, prepare_command_lines() as command_lines, jit.suppress_compilation_warning():
        advance = progress("Compiling", len(PYTHON_WORKLOADS) + len(command_lines))
        for arguments in command_lines:
            with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
                root_command.main(arguments, standalone_mode=False)
            advance()
        for run_workload in PYTHON_WORKLOADS.values():
            run_workload()
            advance()
    print(f"The kernels are compiled, in {jit.CACHE_ROOT}")
