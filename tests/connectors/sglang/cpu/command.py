"""The `sglang` command, as a module that the host can run."""

from sglang.cli.main import main

main()
