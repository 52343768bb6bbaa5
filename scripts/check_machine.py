"""Say in one message what the build lacks here. It runs on whatever Python the machine has."""

import importlib.util
import os
import shutil
import sys
import sysconfig

needs = {
    "Linux": sys.platform == "linux",
    "Python 3.11 or later (choose one with `make PYTHON=...`)": sys.version_info[:2] >= (3, 11),
    "Python's venv module (Debian: python3-venv)": importlib.util.find_spec("ensurepip"),
    "Python's headers (Debian: python3-dev)": os.path.exists(sysconfig.get_path("include") + "/Python.h"),
    "a C compiler (Debian: gcc)": shutil.which(os.environ.get("CC", "cc").split()[0]) or shutil.which("gcc"),
}
if not all(needs.values()):
    sys.exit("kvcairn needs " + ", and ".join(need for need, met in needs.items() if not met))
