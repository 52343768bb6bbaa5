"""Threads and time under one seed. Each thread is a greenlet, which runs until it waits or is preempted.

`install` replaces parts of the standard library for good, so each seed runs in a process of its own.
"""

import concurrent.futures.thread
import contextlib
import math
import queue
import random
import sys
import threading
import time
import zlib

from greenlet import getcurrent, greenlet

STEP_SECONDS, MOST_STEPS = 1e-5, 300_000


class Process:
    def __init__(self, name):
        self.name, self.alive = name, True
        self.thaws_at, self.freezes = 0.0, 0
        self.on_exit = []
        self.clock_ahead = 0.0


class Task(greenlet):
    holds_index = False
    tenant = None  # Whose request it is answering.
    must_not_evict = ""  # Why not.


class World:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.now, self.steps, self.trace = 0.0, 0, 0
        self._tasks, self._killed, self._spawned = [], [], 0
        self._loop = getcurrent()

    def spawn(self, process, job, *arguments):
        task = Task(lambda: job(*arguments), self._loop)
        self._spawned += 1
        task.process, task.number, task.ready, task.until = process, self._spawned, bool, 0.0
        self._tasks.append(task)
        return task

    def wait(self, ready, seconds=math.inf):
        task = getcurrent()
        task.ready, task.until = ready, self.now + seconds
        self._loop.switch()
        return ready()

    def sleep(self, seconds):
        self.wait(bool, seconds)

    @contextlib.contextmanager
    def checking(self):
        """A check that fails inside the product ends the run, whatever would catch it there."""
        try:
            yield
        except Exception as error:  # noqa: BLE001
            self._loop.throw(error)

    def do_io(self):
        with self.checking():
            assert not getcurrent().holds_index, "the index's lock is held across I/O"
        self.sleep(0)

    def freeze(self, process, seconds):
        process.thaws_at, process.freezes = self.now + seconds, process.freezes + 1

    def kill(self, process):
        """No `finally` runs: its tasks are kept, and never resumed."""
        process.alive = False
        self._killed += [task for task in self._tasks if task.process is process]
        self._tasks = [task for task in self._tasks if task.process is not process]
        for clean_up in process.on_exit:
            clean_up()

    def run(self, job):
        main = self.spawn(Process("simulation"), job)
        while not main.dead:
            now = self.now
            able = [t for t in self._tasks if t.process.thaws_at <= now and (t.until <= now or t.ready())]
            if not able:
                self.now = min(
                    t.until if t.process.thaws_at <= now else t.process.thaws_at for t in self._tasks
                )
                continue
            task = self.random.choice(able)
            self.now, self.steps = now + STEP_SECONDS, self.steps + 1
            self.trace = zlib.crc32(b"%d " % task.number, self.trace)
            if self.steps > MOST_STEPS:
                raise AssertionError(f"it goes on for ever, in {task.process.name}")
            task.switch()
            if task.dead:
                self._tasks.remove(task)


def install(world):
    class Lock:
        def __init__(self):
            self.owner, self.check = None, None  # `check` marks an index's lock.
            self._preempts = sys._getframe(1).f_globals["__name__"].startswith("kvcairn")

        def acquire(self, blocking=True, timeout=-1):
            if blocking and self._preempts and world.random.random() < 0.5:
                world.sleep(0)
            if self.owner is not None and not (
                blocking and world.wait(lambda: self.owner is None, math.inf if timeout < 0 else timeout)
            ):
                return False
            self.owner = getcurrent()
            if self.check:
                self.owner.holds_index = True
            return True

        def release(self):
            if self.check:
                with world.checking():
                    self.check()
                self.owner.holds_index = False
            self.owner = None

        __enter__ = acquire

        def __exit__(self, *exception):
            self.release()

    class Thread:
        def __init__(self, target, args=(), name=None, daemon=None):
            self._job, self._task = (target, *args), None

        def start(self):
            self._task = world.spawn(getcurrent().process, *self._job)

        def is_alive(self):
            return self._task is not None and not self._task.dead

        def join(self, timeout=None):
            world.wait(lambda: not self.is_alive(), math.inf if timeout is None else timeout)

    class Local:
        def __setattr__(self, name, value):
            self.__dict__[name, getcurrent()] = value

        def __getattr__(self, name):
            if (name, getcurrent()) not in self.__dict__:
                raise AttributeError(name)
            return self.__dict__[name, getcurrent()]

    # Conditions, events, semaphores, futures and pools are Python's own, on top of these.
    threading.Lock = threading._allocate_lock = Lock
    threading.RLock, threading.Thread, threading.local = threading._PyRLock, Thread, Local
    threading.get_ident = lambda: id(getcurrent())
    queue.SimpleQueue = queue._PySimpleQueue
    concurrent.futures.thread._global_shutdown_lock = contextlib.nullcontext()
    time.monotonic = threading._time = lambda: world.now
    time.time, time.sleep = lambda: 1.8e9 + world.now + getcurrent().process.clock_ahead, world.sleep
    random._urandom = world.random.randbytes
