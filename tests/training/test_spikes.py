import math
import random
from pathlib import Path

import pytest

from oarlock.training.logging.spikes import Spikes
from oarlock.training.reports import Report
from oarlock.training.step import OVERFLOW

pytestmark = pytest.mark.unit


def noticed(losses, norms=None, skipped="the loss was not finite"):
    said = []
    spikes = Spikes(Path("run"), 0, said.append)
    for step, (loss, norm) in enumerate(zip(losses, norms or [1.0] * len(losses), strict=True), 1):
        spikes.add(
            Report("train", step, 1, loss, 8, {}, 0.1, norm, None if math.isfinite(loss + norm) else skipped)
        )
    return [int(each.rpartition(" ")[2]) for each in said]


def curve(noise, steps=2000):
    draw = random.Random(0)
    return [(2 + 8 / (1 + step / 50)) * draw.lognormvariate(0, noise) for step in range(steps)]


@pytest.mark.parametrize("noise", [0.01, 0.1, 0.5, 1])
def test_noise_is_no_spike(noise):
    assert noticed(curve(noise), curve(noise)) == []


def test_a_smooth_loss_that_doubles_is_a_spike_though_it_began_higher():
    losses = curve(0.02)
    losses[1500] *= 2
    assert noticed(losses) == [1501]


def test_the_gradient_norm_alone_can_be_a_spike():
    norms = curve(0.5)
    norms[700] *= 100
    assert noticed(curve(0.1), norms) == [701]


def test_notices_are_few():
    losses = curve(0.1)
    losses[100::100] = [1e4] * 19
    losses[50::100] = losses[51::100] = [math.nan] * 20
    assert noticed(losses) == [51, 101, 151, 201, 251, 301]


def test_an_overflow_of_fp16_is_news_only_if_the_loss_leaps():
    assert noticed([1.0] * 9 + [100.0], [math.inf] * 10, skipped=OVERFLOW) == [10]
