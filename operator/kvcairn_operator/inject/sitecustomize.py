"""Written by kvcairn's webhook. Python runs it at each start, since its folder is on PYTHONPATH.

It runs in the engine's image, so it must suit any Python, and never raise.
"""

import os
import sys


def _equip():
    # type: () -> None
    here = os.path.dirname(os.path.abspath(__file__))
    path = []
    for entry in sys.path:
        if os.path.dirname(entry) == here and entry.endswith(".path"):
            # This file holds the PYTHONPATH that the container would have had.
            with open(entry, "rb") as file:
                own = getattr(os, "fsdecode", str)(file.read())
            path += [os.path.abspath(each) for each in own.split(":") if own]
        elif entry != here:
            path.append(entry)
    path.append(os.path.join(here, "site-packages"))  # Last, so that it hides nothing of the image's.
    sys.path[:] = path
    for switch, plugins in (("KVCAIRN_VLLM", "VLLM_PLUGINS"), ("KVCAIRN_SGLANG", "SGLANG_PLUGINS")):
        allowed = os.environ.get(plugins)
        if plugins == "SGLANG_PLUGINS" and not allowed:  # To SGLang an empty list allows all, to vLLM none.
            continue
        # As the plug-in reads it.
        is_on = os.environ.get(switch, "").strip().lower() in ("1", "true", "yes", "on")
        if is_on and allowed is not None and "kvcairn" not in allowed.split(","):
            os.environ[plugins] = allowed + ",kvcairn" if allowed else "kvcairn"


def _run_the_images_own():
    # type: () -> None
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if "sitecustomize" not in str(error):
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)  # The import that is under way looks for it.


if __name__ == "sitecustomize":
    try:
        _equip()
        _run_the_images_own()
    except Exception as error:  # noqa: BLE001
        sys.stderr.write("Error in sitecustomize: " + repr(error) + "\n")
