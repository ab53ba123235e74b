"""The rounds of successive halving, with no training."""

from dataclasses import dataclass

import pytest

from spark_dl_ml._ml.search import halve


@dataclass
class Runner:
    quality: float
    fails_at: int = 999
    last: int = 27
    epochs: int = 0

    @property
    def rank_score(self):
        return None if self.epochs >= self.fails_at else self.quality

    @property
    def has_ended(self):
        return self.epochs == self.last


def train(runners, until):
    for runner in runners:
        assert (until or runner.last) > runner.epochs
        runner.epochs = min(until or runner.last, runner.last, runner.fails_at)


def test_a_third_goes_on_for_three_times_the_epochs():
    runners = [Runner(quality) for quality in range(27)]
    assert halve(runners, train, 1, 3) is runners[-1]
    assert [each.epochs for each in runners] == [1] * 18 + [3] * 6 + [9] * 2 + [27]


@pytest.mark.parametrize(("count", "factor"), [(1, 3), (2, 1.1), (5, 2), (100, 2.5)])
def test_the_best_is_trained_to_its_end(count, factor):
    runners = [Runner(-quality, last=5) for quality in range(count)]
    assert halve(runners, train, 2, factor) is runners[0]
    assert runners[0].has_ended


def test_when_the_leaders_fail_the_next_best_goes_on():
    runners = [Runner(0), Runner(1), Runner(2, fails_at=20), Runner(3, fails_at=2)]
    assert halve(runners, train, 1, 2) is runners[1]
    assert halve([Runner(0, fails_at=1), Runner(1, fails_at=9)], train, 1, 3) is None


def test_a_tie_at_the_cut_goes_on():
    runners = [Runner(1, last=last) for last in (3, 9, 27)] + [Runner(0)]
    halve(runners, train, 1, 3)
    assert [each.epochs for each in runners] == [3, 9, 27, 1]
