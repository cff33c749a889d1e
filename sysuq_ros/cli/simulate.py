"""`sysuq simulate`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from sysuq_ros.cli.console import show_progress
from sysuq_ros.core.errors import InputError
from sysuq_ros.core.files import stage_output


def simulate_landings(
    directory: Annotated[Path, Argument(help="The new directory, which gets one bag per landing.")],
    landing_names: Annotated[
        list[str] | None,
        Option("--landing", metavar="NAME", help="One of the twelve landings. Repeatable; all by default."),
    ] = None,
    training: Annotated[
        int, Option(min=0, max=10_000, metavar="N", help="Simulate N training landings instead of the twelve.")
    ] = 0,
    skip: Annotated[int, Option(min=0, metavar="N", help="Skip the first N training landings.")] = 0,
    every: Annotated[int, Option(min=1, metavar="N", help="Keep every Nth frame.")] = 1,
    demo: Annotated[
        bool, Option("--demo", help="Simulate the landings of `sysuq demo` instead of the twelve.")
    ] = False,
    ground_robot: Annotated[
        bool, Option("--ground-robot", help="Write one bag of a ground robot's detections instead of landings.")
    ] = False,
) -> None:
    """Write simulated landings, or a simulated ground robot, as bags."""
    from sysuq_ros.reports.formatting import format_count
    from sysuq_ros.simulation.ground_robot import write_ground_robot_bag
    from sysuq_ros.simulation.landings import LANDINGS, generate_demo_landings, generate_training_landing, get_landing
    from sysuq_ros.simulation.recording import write_landing

    if ground_robot:
        if landing_names or training or skip or demo or every > 1:
            raise InputError("--ground-robot takes no other option: remove them")
        with stage_output(directory, is_directory=True) as staging_path:
            write_ground_robot_bag(staging_path / "aisle")
        print(f"Wrote a simulated ground robot's bag to {directory / 'aisle'}")
        return
    if skip and not training:
        raise InputError(f"--skip {skip} applies only to training landings: add --training N")
    names = dict.fromkeys(landing_names or (() if training or demo else LANDINGS))
    landings = [*map(get_landing, names), *map(generate_training_landing, range(skip, skip + training))]
    landings += generate_demo_landings() if demo else []
    with stage_output(directory, is_directory=True) as staging_path, show_progress() as progress:
        advance = progress("Simulating", len(landings))
        for landing in landings:
            write_landing(landing, staging_path, every)
            advance()
    print(f"Wrote {format_count(len(landings), 'simulated landing')} to {directory}")
