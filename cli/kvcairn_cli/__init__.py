"""The `kvcairn` command.

__main__.py  where `kvcairn` and `kubectl kvcairn` start
kubectl.py   the commands of `kubectl kvcairn`
main.py      the commands of `kvcairn`
admin/       the commands for people who run a cache
servers/     `node`, `serve` and `route`
bench/       `bench`
dashboard/   `dashboard`
demo/        `demo`
replay/      `replay`
common/      what the commands share
"""
