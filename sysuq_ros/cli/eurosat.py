"""`sysuq eurosat`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sysuq_ros.cli import options
from sysuq_ros.cli.console import print_report, show_progress
from sysuq_ros.core.files import stage_output


def reproduce_eurosat_study(
    directory: Annotated[Path, Argument(help="EuroSAT RGB, unpacked, with one subdirectory per class.")],
    output_directory: Annotated[
        Path, Option("--out", "-o", help="The output directory for the report and the table.")
    ] = Path("sysuq-eurosat"),
    models: Annotated[Path, Option(help="The directory of the networks. Missing ones are trained.")] = Path(
        "eurosat-models"
    ),
    network: Annotated[
        list[str] | None, Option(help="A timm model name. Repeatable; the four published networks by default.")
    ] = None,
    from_scratch: Annotated[
        list[str] | None, Option("--scratch", help="A network to train without pretrained weights. Repeatable.")
    ] = None,
    stored: Annotated[list[Path] | None, Option(help="An .npz file with another network's logits. Repeatable.")] = None,
    epochs: Annotated[float, Option(min=0.01, help="The number of training epochs.")] = 16,
    size: Annotated[int, Option(min=16, max=1024, help="The side length in pixels that images are resized to.")] = 128,
    overwrite: options.OverwriteFlag = False,
) -> None:
    """Reproduce Bhattacharjee and Jung (2024) on EuroSAT."""
    from sysuq_ros.experiments.eurosat.settings import DEFAULT_NETWORKS, EurosatSettings
    from sysuq_ros.experiments.eurosat.study import run_eurosat_study

    networks = network or DEFAULT_NETWORKS
    settings = EurosatSettings(directory, models, networks, from_scratch or (), stored or (), epochs, size)
    with (
        stage_output(output_directory, overwrite=overwrite, is_directory=True) as staging_path,
        show_progress() as progress,
    ):
        report = run_eurosat_study(settings, progress)
        report.write(staging_path)
    print_report(report, output_directory)
