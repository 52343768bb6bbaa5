"""In vLLM's environment: what can be learnt of it without starting an engine."""

import re
from pathlib import Path

import vllm
from vllm.utils.argparse_utils import FlexibleArgumentParser

from kvcairn_connectors.vllm.internals import contract
from kvcairn_connectors.vllm.internals.startup import adding


def moved_names(before=""):
    exec(before)
    return contract.moved()


def files_with(pattern):
    """Outside vLLM's models and connectors."""
    root = Path(vllm.__file__).parent
    names = [
        str(file.relative_to(root)) for file in root.rglob("*.py") if re.search(pattern, file.read_text())
    ]
    return {name for name in names if not re.match("models/|.*kv_(transfer|offload)/", name)}


def kinds_of_extra_keys():
    source = Path(vllm.__file__).with_name("v1").joinpath("core/kv_cache_utils.py").read_text()
    return re.search(r"extra_keys: list\[Any\] = \(\s*(.*?)\s*\)", source)[1].split(" + ")


def request_fields():
    return set(vllm.v1.engine.EngineCoreRequest.__struct_fields__)


def may_refuse(*architectures):
    models = vllm.ModelRegistry.models
    return [
        name
        for name in architectures
        if name in models and adding._may_refuse(models[name].module_name, False)
    ]


def connectors(*flags, before=""):
    """Those that these flags come to, and the policy for a failed load."""
    exec(before)
    parsed = vllm.EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(list(map(str, flags)))
    transfer = vllm.EngineArgs.from_cli_args(parsed).create_engine_config().kv_transfer_config
    return [
        each["kv_connector"] for each in adding._connectors(transfer)
    ], transfer and transfer.kv_load_failure_policy
