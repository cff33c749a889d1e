"""The arguments and flags that several commands share.

A command's own flags are the parameters of its function. The shared flags come in groups, each declared by the
signature of one `declare_*_flags` function. A `StrictCommand` subclass lists the groups that its command accepts, and
the command gets their values from `get_dataset_options`, under the keyword names of the Python API.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, TypeVar, cast

from typer import Argument, CallbackParam, Context, Option, Typer
from typer.core import TyperCommand
from typer.main import get_command

from sysuq_ros.core.errors import InputError
from sysuq_ros.core.option_help import OPTION_HELP

if TYPE_CHECKING:
    from sysuq_ros.api.options import DatasetOptions
    from sysuq_ros.datasets.settings import DatasetSettings

CommandSettingsT = TypeVar("CommandSettingsT", bound="DatasetSettings")

RecordingArgument = Annotated[
    Path, Argument(help="A bag, a video, an image directory or a MOTChallenge directory.", show_default=False)
]
RecordingsArgument = Annotated[
    list[Path], Argument(help="Bags, videos, image or MOTChallenge directories, a data.yaml, or a study file.")
]
ModelFlag = Annotated[Path | None, Option(metavar="FILE|MODULE:NAME", help=OPTION_HELP["model"])]
DetectionsFlag = Annotated[str | None, Option(metavar="TOPIC|FILE", help=OPTION_HELP["detections"])]
RequireFlag = Annotated[
    list[str] | None,
    Option(
        metavar="LIMIT", help="A requirement such as 'miss_rate<0.3', which determines the exit status. Repeatable."
    ),
]
OverwriteFlag = Annotated[bool, Option("--overwrite", help="Replace existing output of the same name.")]
JsonFlag = Annotated[bool, Option("--json", help="Print JSON.")]
LogitsFlag = Annotated[bool, Option("--logits", help="The scores are logits. Negative scores always are.")]
NoImagesFlag = Annotated[bool, Option("--no-images", help="Monitor only the scores.")]


class StrictCommand(TyperCommand):
    """A command that accepts the flags of `flag_groups`, and rejects a repeated flag that takes one value."""

    flag_groups: ClassVar[tuple[Callable[..., None], ...]] = ()
    _has_group_flags = False

    def get_params(self, ctx: Any) -> list[Any]:
        # Added on first use, so that a run builds the flags of one command only.
        if not self._has_group_flags:
            self._has_group_flags = True
            for declare_flags in self.flag_groups:
                group_app = Typer(add_completion=False)
                group_app.command()(declare_flags)
                flags = get_command(group_app).params
                names = {flag.name for flag in flags}  # a later group redefines the flags of an earlier one
                self.params[:] = [*(flag for flag in self.params if flag.name not in names), *flags]
        return super().get_params(ctx)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        # The parser would silently keep only the last value.
        _, _, occurrences = self.make_parser(ctx).parse_args(args=list(args))
        for option, count in Counter(occurrences).items():
            if count > 1 and not option.multiple and not getattr(option, "is_flag", False):
                is_detector_source = option.name in ("model", "detections")
                hint = "to compare two, use `sysuq compare`" if is_detector_source else "give it once"
                raise InputError(f"{option.opts[0]} was given {count} times, and takes one value: {hint}")
        return super().parse_args(ctx, args)


def _store_flag(context: Context, parameter: CallbackParam, value: Any) -> None:
    if value is not None and value is not False and value not in ((), []):
        context.ensure_object(dict)[parameter.name] = value


def _create_flag(name: str, metavar: str | None = None, help_suffix: str = "") -> Any:
    """Return the Typer option for the dataset option `name`. Without `metavar`, it is a boolean flag."""
    return Option(
        f"--{name.replace('_', '-')}",
        metavar=metavar,
        help=OPTION_HELP[name] + help_suffix,
        show_default=False,
        expose_value=False,
        callback=_store_flag,
    )


def declare_detector_flags(
    layout: Annotated[str | None, _create_flag("layout", "NAME")] = None,
    classes: Annotated[str | None, _create_flag("classes", "A,B,...")] = None,
    input_size: Annotated[str | None, _create_flag("input_size", "WxH")] = None,
    preprocessing: Annotated[str | None, _create_flag("preprocessing", "MODE")] = None,
    normalization: Annotated[str | None, _create_flag("normalization", "NAME")] = None,
    channel_order: Annotated[str | None, _create_flag("channel_order", "ORDER")] = None,
    device: Annotated[str | None, _create_flag("device", "NAME")] = None,
    min_score: Annotated[float | None, _create_flag("min_score", "SCORE")] = None,
    class_map: Annotated[list[str] | None, _create_flag("class_map", "FROM=TO", " Repeatable.")] = None,
) -> None: ...


def declare_min_scores_flag(
    min_score: Annotated[
        list[float] | None, _create_flag("min_score", "SCORE", " Give it twice for the old and the new detector.")
    ] = None,
) -> None: ...


def declare_image_flags(
    images: Annotated[str | None, _create_flag("images", "TOPIC")] = None,
    frame_rate: Annotated[float | None, _create_flag("frame_rate", "HZ")] = None,
    frame_id: Annotated[str | None, _create_flag("frame_id", "ID")] = None,
    bit_depth: Annotated[int | None, _create_flag("bit_depth", "BITS")] = None,
    split: Annotated[str | None, _create_flag("split", "NAME")] = None,
    replay: Annotated[int | None, _create_flag("replay", "N")] = None,
    salvage: Annotated[bool, _create_flag("salvage")] = False,
) -> None: ...


def declare_recorded_detection_flags(
    detections_size: Annotated[str | None, _create_flag("detections_size", "WxH")] = None,
    detections_fit: Annotated[str | None, _create_flag("detections_fit", "MODE")] = None,
    image_size: Annotated[str | None, _create_flag("image_size", "WxH")] = None,
    latency: Annotated[float | None, _create_flag("latency", "SECONDS")] = None,
) -> None: ...


def declare_label_flags(
    ground_truth: Annotated[str | None, _create_flag("ground_truth", "TOPIC")] = None,
    labels: Annotated[Path | None, _create_flag("labels", "FILE")] = None,
    frame_index: Annotated[Path | None, _create_flag("frame_index", "FILE")] = None,
    label_format: Annotated[str | None, _create_flag("label_format", "NAME")] = None,
    labels_size: Annotated[str | None, _create_flag("labels_size", "WxH")] = None,
) -> None: ...


def declare_time_range_flags(
    start: Annotated[float | None, _create_flag("start", "SECONDS")] = None,
    end: Annotated[float | None, _create_flag("end", "SECONDS")] = None,
    before_labels: Annotated[float | None, _create_flag("before_labels", "SECONDS")] = None,
) -> None: ...


def declare_trust_flag(trust_inputs: Annotated[bool, _create_flag("trust_inputs")] = False) -> None: ...


def declare_group_flag(group_by: Annotated[str | None, _create_flag("group_by", "REGEX")] = None) -> None: ...


def declare_runway_flag(runway: Annotated[str | None, _create_flag("runway", "TOPIC")] = None) -> None: ...


def declare_permission_flag(allow_commands: Annotated[bool, _create_flag("allow_commands")] = False) -> None: ...


def declare_scheduler_flag(scheduler: Annotated[str | None, _create_flag("scheduler", "ADDRESS")] = None) -> None: ...


# What every command accepts that runs a detector or reads its recorded detections.
DETECTION_FLAG_GROUPS = (
    declare_detector_flags,
    declare_permission_flag,
    declare_image_flags,
    declare_recorded_detection_flags,
    declare_time_range_flags,
)
# What `evaluate`, `compare` and `tune` accept.
SCORING_FLAG_GROUPS = (
    *DETECTION_FLAG_GROUPS,
    declare_label_flags,
    declare_group_flag,
    declare_trust_flag,
    declare_runway_flag,
    declare_scheduler_flag,
)


def is_command_allowed(context: Context) -> bool:
    return "allow_commands" in context.ensure_object(dict)


def get_dataset_options(context: Context) -> "DatasetOptions":
    """Return the values of the group flags that were given, by keyword name."""
    options = {name: value for name, value in context.ensure_object(dict).items() if name != "allow_commands"}
    if "class_map" in options:
        options["class_map"] = parse_pairs(options["class_map"], "--class-map FROM=TO", allow_empty_value=True)
    return cast("DatasetOptions", options)


def build_command_settings(
    settings_type: type[CommandSettingsT], paths: list[Path], context: Context, **options: object
) -> CommandSettingsT:
    """Return a command's settings from its `paths`, the group flags in `context`, and its own `options`."""
    from sysuq_ros.api.settings import build_settings
    from sysuq_ros.api.study_file import load_study

    study = load_study(paths, is_command_allowed(context))
    return build_settings(settings_type, study, {**get_dataset_options(context), **options})


def parse_pairs(items: Iterable[str], usage: str, allow_empty_value: bool = False) -> dict[str, str]:
    """Parse KEY=VALUE items. `usage` is the flag and its format, for the error message."""
    pairs = {}
    for item in items:
        key, separator, value = (part.strip() for part in item.partition("="))
        if not (key and separator) or not (value or allow_empty_value) or key in pairs:
            raise InputError(f"invalid value '{item}': write {usage}, with each name once")
        pairs[key] = value
    return pairs
