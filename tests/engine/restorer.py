"""The other process of test_architectures: restores each case, goes on from it, and saves the logits."""

import sys

import torch

import kvcairn
from kvcairn_engine.metrics import EngineMetrics
from kvcairn_engine.model.model import Model
from kvcairn_engine.model.snapshots import HIDDEN, Snapshots
from kvcairn_engine.scheduling.checkpoints import Checkpoints

PAGE_TOKENS = 16


def go_on(model, cache, tokens, length):
    """The logits after several tokens at once, and after one more."""
    several = model.forward(tokens[length:-1], length, cache)
    return [several.logits, model.forward(tokens[-1:], len(tokens) - 1, several.cache).logits]


def restore(model, checkpoints, tokens, zeroed):
    _, snapshot = checkpoints.restore(tokens, None)
    if zeroed:
        state = [
            tensor for name, tensor in snapshot.state.items() if name != HIDDEN and tensor.is_floating_point()
        ]
        for tensor in state or [part for layer in snapshot.kv for part in layer]:
            tensor.zero_()
    head = model.head(snapshot.state[HIDDEN])
    return snapshot.length, [
        head,
        *go_on(model, checkpoints.snapshots.restore(snapshot), tokens, snapshot.length),
    ]


def main(address, cases_file, results_file):
    results = {}
    with kvcairn.connect(address, timeout=30) as cache:
        for folder, cases in torch.load(cases_file).items():
            model = Model.load(folder)
            checkpoints = Checkpoints(model, cache, PAGE_TOKENS, 1, EngineMetrics(), Snapshots(model))
            for length, tokens in cases.items():
                for zeroed in (False, True):
                    results[folder, length, zeroed] = restore(model, checkpoints, tokens, zeroed)
    torch.save(results, results_file)


if __name__ == "__main__":
    main(*sys.argv[1:])
