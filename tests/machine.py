"""A model of what is asynchronous on a Hopper GPU: warpgroups, copies and their barriers.

Each launch draws a speed for every warpgroup and every copy, so some are hundreds of times slower
than others. A warpgroup acts as one thread: races between its warps are not modelled.
"""

import random
from collections import deque
from dataclasses import dataclass, field

from greenlet import getcurrent, greenlet

chance = random.Random(0)


class Barrier:
    """PTX's mbarrier. A phase ends when all have arrived, and all expected bytes have landed."""

    def start(self, count):
        self.count, self.missing, self.bytes, self.parity = count, count, 0, 0

    def update(self, arrivals=0, expected=0):
        self.missing, self.bytes = self.missing - arrivals, self.bytes + expected
        assert self.missing >= 0, "a barrier has too many arrivals"
        if self.missing == self.bytes == 0:
            self.missing, self.parity = self.count, self.parity ^ 1


def _speed():
    return 10 ** chance.uniform(-1.5, 1.5)


@dataclass(eq=False)
class Queue:
    """Copies that land in order, each as a function."""

    program: int
    waiting: deque = field(default_factory=deque)
    speed: float = field(default_factory=_speed)

    def is_ready(self):
        return bool(self.waiting)

    def step(self):
        self.waiting.popleft()()


class Warpgroup(greenlet):
    def __init__(self, machine, program, function):
        super().__init__(function, machine.scheduler)
        self.machine, self.program, self.speed = machine, program, _speed()
        self.copies, self.products, self.is_ready = Queue(program), deque(), lambda: True
        machine.actors += [self, self.copies]

    def step(self):
        self.switch()
        if self.dead:
            assert not self.products, "a warpgroup has ended before its products"
            self.is_ready = lambda: False


class Machine:
    def __init__(self):
        self.scheduler, self.actors = getcurrent(), []

    def run(self, enter):
        """Until all have ended. `enter` is told whose program runs next."""
        while ready := [actor for actor in self.actors if actor.is_ready()]:
            (actor,) = chance.choices(ready, [actor.speed for actor in ready])
            enter(actor.program)
            actor.step()
        stuck = {each.program for each in self.actors if isinstance(each, Warpgroup) and each}
        assert not stuck, f"the programs {stuck} wait for ever"


def pause(until=lambda: True):
    """The calling warpgroup lets the others run."""
    group = getcurrent()
    group.is_ready = until
    group.machine.scheduler.switch()


def in_any_order(landing):
    group = getcurrent()
    group.machine.actors.append(Queue(group.program, deque([landing])))


def side_by_side(functions):
    """The calling warpgroup runs the first, and new ones the others."""
    first = getcurrent()
    others = [Warpgroup(first.machine, first.program, each) for each in functions[1:]]
    functions[0]()
    pause(lambda: all(other.dead for other in others))
    queues = [each for each in first.machine.actors if isinstance(each, Queue)]
    late = any(queue.waiting for queue in queues if queue.program == first.program)
    assert not late, "a program has ended before its copies"
