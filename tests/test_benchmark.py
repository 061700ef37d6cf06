"""The benchmark's own workings. Speed itself is never asserted in a test."""

import argparse
import itertools
from types import SimpleNamespace

import pytest
from benchmarks import race
from support import optional


@pytest.fixture
def benchmark(tmp_path):
    optional("torchvision")
    from benchmark import Benchmark

    return Benchmark(argparse.Namespace(frames=8, rounds=2, compile=["off"]), tmp_path)


@pytest.mark.slow
def test_a_ratio_is_the_median_of_ours_over_theirs_turn_by_turn(benchmark):
    ours, theirs = SimpleNamespace(rates=[10, 60, 40]), SimpleNamespace(rates=[10, 10, 20])
    benchmark.compare("ratio", ours, theirs)
    assert (benchmark.figures["ratio"], benchmark.spreads["ratio"]) == (2, [1, 6])


def test_a_rate_counts_the_wait_for_the_device_and_not_the_first_call(monkeypatch):
    clock, sent, costs = [0.0], [], itertools.chain([30], itertools.repeat(0.125))

    def takes(seconds):
        clock[0] += seconds

    job = race.Job(run=lambda: takes(next(costs)), frames=8, wait=lambda: takes(1))
    monkeypatch.setattr(race, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    monkeypatch.setattr(race, "sys", SimpleNamespace(stderr=None, platform="linux"))
    race._serve(lambda: job, SimpleNamespace(send=sent.append, recv=iter([True, False]).__next__))
    first_call, (rate, _) = sent
    assert (first_call, rate) == (31, 2 * 8 / 1.25)  # two calls fill a turn


@pytest.mark.slow
def test_a_race_sets_our_loader_over_pytorchs(benchmark, data, monkeypatch):
    monkeypatch.setattr("benchmark.drawn", lambda people: data)
    benchmark.loader()
    ours, plain = (benchmark.contenders[f"loader: {side}"] for side in ("ours", "plain"))
    low, high = benchmark.spreads["loader_vs_plain"]
    # Over two turns, the quotient of the mean rates lies between the turns' own quotients.
    assert low <= ours["frames_per_second"] / plain["frames_per_second"] <= high
    assert f"{low:.2f} to {high:.2f}" in benchmark.text()
