"""`sysuq train detector`, `sysuq train classifier` and `sysuq train predictor`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option, Typer

from sysuq_ros.cli import options
from sysuq_ros.cli.console import print_warnings, show_progress
from sysuq_ros.core.errors import require_training_packages
from sysuq_ros.core.files import stage_output

OutputFlag = Annotated[Path, Option("--out", "-o", help="The ONNX file to write.")]
SeedFlag = Annotated[int, Option(min=0, help="The seed of the initial weights and of the sampling.")]

app = Typer(help="Train a model and export it to ONNX.", no_args_is_help=True)


class TrainDetectorCommand(options.StrictCommand):
    flag_groups = (options.declare_image_flags, options.declare_label_flags, options.declare_time_range_flags)


@app.command("detector", cls=TrainDetectorCommand)
def write_trained_detector(
    context: Context,
    recordings: options.RecordingsArgument,
    output_path: OutputFlag,
    steps: Annotated[int, Option(min=10, help="The number of training steps, of 24 crops each.")] = 6000,
    size: Annotated[int, Option(min=64, max=4096, help="Larger images are downscaled to this longest side.")] = 640,
    seed: SeedFlag = 0,
    overwrite: options.OverwriteFlag = False,
) -> None:
    """Train a small FCOS detector on labelled recordings."""
    require_training_packages("torch")
    from sysuq_ros.datasets.dataset import Dataset
    from sysuq_ros.datasets.settings import DatasetSettings
    from sysuq_ros.training.detector import train_detector

    settings = options.build_command_settings(DatasetSettings, recordings, context)
    with stage_output(output_path, overwrite=overwrite) as staging_path, show_progress() as progress:
        dataset = Dataset.open(settings, progress, require_images=True)
        loaded = [dataset.load_raw_recording(index) for index in range(len(dataset))]
        train_detector(loaded, staging_path, step_count=steps, longest_side=size, seed=seed, progress=progress)
    print_warnings(f"{recording.name}: {warning}" for recording in loaded for warning in recording.collect_warnings())
    print(f"Wrote {output_path}")


@app.command("classifier", cls=options.StrictCommand)
def write_trained_classifier(
    directory: Annotated[Path, Argument(help="Images, in one subdirectory per class.")],
    output_path: OutputFlag,
    network: Annotated[str, Option(help="A timm model name.")] = "mobilenetv2_100",
    from_scratch: Annotated[bool, Option("--scratch", help="Do not download pretrained weights.")] = False,
    epochs: Annotated[float, Option(min=0.01, help="The number of training epochs.")] = 5,
    size: Annotated[int, Option(min=16, max=1024, help="The side length in pixels that images are resized to.")] = 128,
    seed: SeedFlag = 0,
    overwrite: options.OverwriteFlag = False,
) -> None:
    """Train a timm classifier on an image directory."""
    require_training_packages("torch", "timm")
    from sysuq_ros.recordings.image_directory import read_classification_dataset
    from sysuq_ros.training.classifier import train_classifier

    with stage_output(output_path, overwrite=overwrite) as staging_path, show_progress() as progress:
        train_classifier(
            read_classification_dataset(directory),
            staging_path,
            network_name=network,
            pretrained=not from_scratch,
            epochs=epochs,
            image_size=size,
            seed=seed,
            progress=progress,
        )
    print(f"Wrote {output_path}")


@app.command("predictor", cls=options.StrictCommand)
def write_trained_predictor(
    output_path: OutputFlag,
    scene_directory: Annotated[
        Path | None,
        Argument(metavar="[SCENES]", help="A directory of driving scenes. Without one, traffic is generated."),
    ] = None,
    split: Annotated[str, Option(help="The subdirectory of label/ to read.")] = "train",
    generated: Annotated[int, Option(min=1, help="The number of scenes to generate.")] = 400,
    steps: Annotated[int, Option(min=10, help="The number of training steps, of 128 samples each.")] = 6000,
    seed: SeedFlag = 0,
    overwrite: options.OverwriteFlag = False,
) -> None:
    """Train the trajectory predictor."""
    require_training_packages("torch")
    from sysuq_ros.experiments.driving.log_reader import read_scenes
    from sysuq_ros.experiments.driving.predictor_training import train_predictor
    from sysuq_ros.experiments.driving.traffic_simulation import FIRST_TRAINING_SEED, generate_scene

    with stage_output(output_path, overwrite=overwrite) as staging_path, show_progress() as progress:
        if scene_directory:
            scenes = read_scenes(scene_directory, split)[0]
        else:
            scenes = [generate_scene(FIRST_TRAINING_SEED + index) for index in range(generated)]
        train_predictor(scenes, staging_path, step_count=steps, seed=seed, progress=progress)
    print(f"Wrote {output_path}")
