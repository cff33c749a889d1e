"""`sysuq corrupt`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sysuq_ros.cli import options
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.files import protect_inputs, stage_output


def corrupt_model(
    model: Annotated[Path, Argument(help="An ONNX model.")],
    output_path: Annotated[Path, Option("--out", "-o", help="The corrupted copy to write.")],
    noise: Annotated[
        float, Option(min=0, help="Gaussian noise, as a fraction of each tensor's standard deviation.")
    ] = 0.0,
    bit_flips: Annotated[int, Option(min=0, help="The number of bits to flip, among all bits of the weights.")] = 0,
    seed: Annotated[int, Option(min=0, help="The random seed.")] = 0,
    overwrite: options.OverwriteFlag = False,
) -> None:
    """Copy a model with faults in its weights."""
    from sysuq_ros.perturbations.weights import corrupt_weights

    if not noise and not bit_flips:
        raise InputError("no fault was requested: give --noise or --bit-flips")
    with protect_inputs([model]), stage_output(output_path, overwrite=overwrite) as staging_path:
        corrupt_weights(model, staging_path, noise=noise, bit_flips=bit_flips, seed=seed)
    print(f"Wrote {output_path}")
