"""The entry point. Invalid input ends with one line and exit status 2; only a bug prints a traceback."""

import atexit
import gc
import os
import sys
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperGroup

from sysuq_ros import __version__
from sysuq_ros.cli import (
    calibrate,
    check,
    compare,
    compile,
    convert,
    corrupt,
    demo,
    eurosat,
    evaluate,
    fit,
    frames,
    info,
    monitor,
    simulate,
    spec,
    track,
    train,
    tune,
)
from sysuq_ros.cli.console import print_logged_warnings
from sysuq_ros.cli.interrupts import exit_on_interrupt
from sysuq_ros.cli.options import StrictCommand
from sysuq_ros.core.errors import InputError, format_options_as_flags
from sysuq_ros.core.files import protect_inputs
from sysuq_ros.core.text import escape_control_characters

# More objects than the imports allocate. Scanning those for cycles takes a seventh of a short run.
GC_ALLOCATION_THRESHOLD = 500_000

COMMAND_SECTIONS = {
    "Test a detector": ("evaluate", "compare", "tune", "demo"),
    "Monitor it at run time": ("calibrate", "monitor", "compile"),
    "Inspect and prepare recordings": ("info", "frames", "track", "convert"),
    "Specify a system": ("spec", "check", "fit"),
    "Run experiments": ("simulate", "train", "corrupt", "eurosat"),
}
MAX_SUMMARY_LENGTH = 200  # of a command in the list, which wraps instead of truncating


class SectionedGroup(TyperGroup):
    """Lists the commands by job, in the order of COMMAND_SECTIONS."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        name_width = max(map(len, self.commands))
        for title, names in COMMAND_SECTIONS.items():
            rows = [
                (name.ljust(name_width), self.commands[name].get_short_help_str(MAX_SUMMARY_LENGTH)) for name in names
            ]
            with formatter.section(title):
                formatter.write_dl(rows)


app = typer.Typer(
    cls=SectionedGroup,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    no_args_is_help=True,
)
app.command("demo", cls=StrictCommand)(demo.run_demo_study)
app.command("evaluate", cls=evaluate.EvaluateCommand)(evaluate.evaluate_recordings)
app.command("compare", cls=compare.CompareCommand)(compare.compare_detectors)
app.command("tune", cls=tune.TuneCommand)(tune.tune_tracker)
app.command("info", cls=StrictCommand)(info.list_topics)
app.command("convert", cls=convert.ConvertCommand)(convert.convert_recording)
app.command("frames", cls=frames.FramesCommand)(frames.export_images)
app.command("fit", cls=fit.FitCommand)(fit.write_fitted_tracker)
app.command("track", cls=track.TrackCommand)(track.write_tracks)
app.command("spec", cls=spec.ContractCommand)(spec.evaluate_sources)
app.command("check", cls=spec.ContractCommand)(check.check_contract)
app.command("calibrate", cls=calibrate.CalibrateCommand)(calibrate.write_calibration)
app.command("monitor", cls=monitor.MonitorCommand)(monitor.monitor_recording)
app.command("compile", cls=StrictCommand)(compile.compile_kernels)
app.command("corrupt", cls=StrictCommand)(corrupt.corrupt_model)
app.command("simulate", cls=StrictCommand)(simulate.simulate_landings)
app.command("eurosat", cls=StrictCommand)(eurosat.reproduce_eurosat_study)
app.add_typer(train.app, name="train")


@app.callback(invoke_without_command=True)
def handle_global_options(
    version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
) -> None:
    """Learn when to stop trusting learned perception, and what your system needs from it."""
    if version:
        print(__version__)
        raise typer.Exit


def main() -> None:
    os.environ.setdefault("OPENCV_LOG_LEVEL", "OFF")  # an undecodable image is reported as an InputError
    gc.set_threshold(GC_ALLOCATION_THRESHOLD)
    atexit.register(_skip_final_collection)
    try:
        with exit_on_interrupt(), protect_inputs(), print_logged_warnings():
            app(prog_name="sysuq")
    except MemoryError:
        _exit_with_error("out of memory: close other programs, or process fewer frames with --start and --end")
    except InputError as error:
        _exit_with_error(format_options_as_flags(str(error)))
    except OSError as error:
        _exit_with_error(
            f"{error.filename or 'a file'}: {error.strerror or error}; check the path, its permissions and free space"
        )


def _skip_final_collection() -> None:
    if "torch" not in sys.modules:  # its extensions would report the frozen objects as leaks
        gc.freeze()


def _exit_with_error(message: str) -> NoReturn:
    print("error:", escape_control_characters(" ".join(message.splitlines())), file=sys.stderr)
    sys.exit(2)
