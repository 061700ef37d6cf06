"""The benchmark's own workings. Speed itself is never asserted in a test."""

import argparse

from support import optional


def test_a_race_gives_a_ratio_with_its_spread(data, tmp_path, monkeypatch):
    optional("torchvision")
    from benchmark import Benchmark

    monkeypatch.setattr("benchmark.drawn", lambda people: data)
    benchmark = Benchmark(argparse.Namespace(frames=8, rounds=2, no_compile=True), tmp_path)
    benchmark.loader()
    low, high = benchmark.spreads["loader_vs_plain"]
    assert 0 < low <= benchmark.figures["loader_vs_plain"] <= high
    assert "loader_vs_plain" in benchmark.text()
