"""A server that builds vLLM's engine itself, as KServe's does."""

from vllm import AsyncEngineArgs, AsyncLLMEngine
from vllm.utils.argparse_utils import FlexibleArgumentParser

options = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args()
engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs.from_cli_args(options))
