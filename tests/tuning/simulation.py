"""Trials whose step times are given, on a clock of their own."""

import math
import random
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from lit_guide._tuning.facts import Facts
from lit_guide._tuning.lab import Lab
from lit_guide._tuning.numerics import FirstStep
from lit_guide._tuning.protocol import Opening, OutOfTime, TrialFailed, Turn
from lit_guide._tuning.search import Search
from lit_guide._tuning.techniques import Technique, compiles

STEP_SECONDS = 0.1
FACTS = Facts(steps=10_000)


@dataclass
class Machine:
    """`gains` are by label, and multiply. A function takes the labels and the process's number."""

    gains: object
    noise: float = 0.02
    drift: object = lambda now: 1
    stall: object = lambda labels, turn: 1
    compile_seconds: float = 30
    crashes: frozenset = frozenset({"nothing"})
    miscomputes: str = ""
    facts: Facts = FACTS
    seed: int = 0
    now: float = 0
    started: Counter = field(default_factory=Counter)
    running: int = 0

    def search(self, *ladders, budget=180, **options):
        """Each ladder is a family's name, or a list of techniques."""
        self.random = random.Random(self.seed)
        ladders = [[Technique(x, x, {})] if isinstance(x, str) else x for x in ladders]
        lab = Lab(lambda setting, check: _Trial(self, setting, check), budget, lambda: self.now)
        lab.open()
        search = Search(lab, budget, **options)
        search.run([(ladder[0].family, ladder) for ladder in ladders])
        lab.close()
        assert self.running == 0
        self.rows = {row.technique: row for row in search.rows}
        self.gain, self.advice = search.gain, " ".join(search.advice())
        return [technique.label for technique in search.chosen]


class _Trial:
    def __init__(self, machine, setting, check):
        self.machine, self.check, self.answers, self.is_open = machine, check, 0, True
        self.labels = frozenset(technique.label for technique in setting)
        self.start_seconds = 1 + machine.compile_seconds * compiles(setting)
        machine.started[self.labels] += 1
        machine.running += 1
        if callable(machine.gains):
            self.gain = machine.gains(self.labels, machine.started[self.labels])
        else:
            self.gain = math.prod(machine.gains[label] for label in self.labels)

    def ask_for_turn(self, seconds):
        self.machine.latest_turn_seconds = seconds

    def answer(self, patience_seconds, deadline):
        machine = self.machine
        self.answers += 1
        seconds = STEP_SECONDS / self.gain * machine.drift(machine.now)
        seconds *= machine.random.lognormvariate(0, machine.noise)
        seconds *= machine.stall(self.labels, self.answers)
        machine.now += self.start_seconds if self.answers == 1 else seconds
        if machine.now > deadline:
            machine.now = deadline
            raise OutOfTime
        if machine.crashes <= self.labels:
            raise TrialFailed("it crashed")
        if self.answers > 1:
            return Turn(seconds, 1, 2**20)
        step = FirstStep(2.0 if machine.miscomputes in self.labels else 1.0, {"w": np.ones(3)})
        return Opening(machine.facts, step if self.check else None, None)

    def close(self):
        self.machine.running -= self.is_open
        self.is_open = False
