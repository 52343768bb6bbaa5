"""The connectors', on a clock of the test's own."""

from concurrent.futures import Future, wait

import pytest

from kvcairn_connectors import waiting


class Engine:
    def __init__(self, monkeypatch):
        self.now = self.waited = 0.0
        monkeypatch.setattr(waiting, "monotonic", lambda: self.now)
        monkeypatch.setattr(waiting, "wait", self._wait)
        self._budget = waiting.WaitBudget()

    def look_up(self, seconds):
        self._takes, self.answer = seconds, Future()
        return self._budget.wait_for(self.answer)

    def _wait(self, answers, timeout):
        self.now += min(self._takes, timeout)
        self.waited += min(self._takes, timeout)
        if self._takes <= timeout:
            self.answer.set_result(None)
        return wait(answers, 0)


@pytest.fixture
def engine(monkeypatch):
    return Engine(monkeypatch)


def test_a_burst_is_waited_for_until_the_budget_is_spent_however_long_the_engine_was_idle(engine):
    for _ in range(2):
        engine.now += 3600
        assert [engine.look_up(0.004) for _ in range(100)] == [True] * 11 + [False] * 89


@pytest.mark.parametrize("seconds", [0.001, 0.004, 1])
def test_a_steady_stream_takes_a_twentieth_of_the_engine_s_time(engine, seconds):
    while engine.now < 100:
        engine.now += 0.01
        if not engine.look_up(seconds):
            engine.answer.set_result(None)
    assert engine.waited == pytest.approx((100 - engine.waited) / 20, rel=0.03)


def test_no_lookup_is_waited_for_while_another_is_overdue(engine):
    assert not engine.look_up(1)
    overdue = engine.answer
    assert not engine.look_up(0.001) and engine.waited == 0.01
    overdue.set_result(None)
    assert engine.look_up(0.001)
