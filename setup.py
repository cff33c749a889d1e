import re
from glob import glob
from pathlib import Path

from setuptools import find_packages, setup

NAME = "sysuq_ros"
NODE_NAMES = ("simulator", "injector", "detector", "classifier", "monitor", "tracker", "dashboard", "recorder")
NODE_EXECUTABLES = [*(f"{name}_node" for name in NODE_NAMES), "pipeline"]
(VERSION,) = re.findall(r'__version__ = "(.+)"', (Path(__file__).parent / NAME / "__init__.py").read_text())

setup(
    name=NAME,
    version=VERSION,
    description="When to stop trusting learned perception, and what your system needs from it",
    license="Apache-2.0",
    packages=find_packages(include=[NAME, f"{NAME}.*"]),
    package_data={NAME: ["py.typed", "models/*", "nodes/fastdds.xml"], "": ["templates/*.html"]},
    data_files=[
        ("share/ament_index/resource_index/packages", [f"resource/{NAME}"]),
        (f"share/{NAME}", ["package.xml"]),
        (f"share/{NAME}/config", [*glob("config/*"), f"{NAME}/nodes/fastdds.xml"]),
        (f"share/{NAME}/models", glob(f"{NAME}/models/*")),
        (f"share/{NAME}/launch", glob("launch/*.launch.*")),
    ],
    python_requires=">=3.10",
    install_requires=[
        "numpy>=1.26",
        "scipy>=1.11",
        "numba>=0.62,<0.69",  # core/jit*.py use its internals: run the tests before raising the limit
        "scikit-learn>=1.4",
        "mapie>=1.1",
        "filterpy>=2",
        "threadpoolctl>=3",
        "cloudpickle>=2",
        # The two install into one directory, so never both. The GPU build also runs on a CPU.
        "onnxruntime-gpu>=1.20; sys_platform == 'linux' and platform_machine == 'x86_64'",
        "onnxruntime>=1.20; sys_platform != 'linux' or platform_machine != 'x86_64'",
        "onnx>=1.16",
        "rosbags>=0.11",
        "mcap>=1.2.1",
        "zstandard",
        "lz4",
        "av>=17.1",
        "opencv-python-headless>=4.9",
        "pydantic>=2.8",
        "PyYAML>=5.4",
        "typer>=0.29.1",
        "rich>=13.8",
        "matplotlib>=3.7",
        "pillow>=9",
        "jinja2>=3",
        "typing_extensions>=4.6",
    ],
    extras_require={
        "train": ["torch>=2.5", "timm>=1"],
        "cluster": ["distributed"],
        "argoverse": ["pyarrow"],
        "test": ["pytest>=8", "hypothesis"],  # for `colcon test`, which runs pytest only if it is listed here
    },
    entry_points={
        "console_scripts": [
            "sysuq = sysuq_ros.cli.main:main",
            "list_parameters = sysuq_ros.nodes.parameter_names:print_parameter_names",
            *(f"{name} = sysuq_ros.nodes.main:{name}" for name in NODE_EXECUTABLES),
        ]
    },
)
