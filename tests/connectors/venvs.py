"""Engines run in environments of their own, which `make test-engines` installs."""

import functools
import os
import shutil
import sysconfig
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
OLDER_VLLM = os.environ.get("VLLM_RELEASE") == "older"


def program(engine, name="python"):
    path = ROOT / f".venv-{engine}" / "bin" / name
    assert path.exists(), f"there is no {path}: run `make test-engines`"
    return str(path)


@functools.cache
def _metadata():
    """A folder with the package's entry points, and none of this environment's other packages."""
    folder = tempfile.TemporaryDirectory()
    (installed,) = Path(sysconfig.get_path("purelib")).glob("kvcairn-*.dist-info")
    copy = shutil.copytree(installed, Path(folder.name, installed.name))
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    lines = (f"[{group}]\nkvcairn = {points['kvcairn']}\n" for group, points in groups.items())
    (copy / "entry_points.txt").write_text("".join(lines))  # As this tree has them, whichever was installed.
    return folder


def environment(*more_paths, **variables):
    """With our packages on the path, as the webhook puts them, and with no telemetry."""
    paths = [*more_paths, *(ROOT / part for part in ("kernels", "client", "connectors")), _metadata().name]
    paths += [ROOT / ".venv-vllm/older"] * OLDER_VLLM
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "DO_NOT_TRACK": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "LMCACHE_TRACK_USAGE": "false",
        "VLLM_NO_USAGE_STATS": "1",
        "OMP_NUM_THREADS": "1",
        **variables,
    }
