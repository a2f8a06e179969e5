"""Histograms in plain numbers: one thread counts, and the library's would take locks for each."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

from prometheus_client import Metric
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.utils import floatToGoString


class Histogram:
    __slots__ = ("_bounds", "_counts", "sum")

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds, self._counts, self.sum = bounds, [0] * (len(bounds) + 1), 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self.sum += value

    def buckets(self) -> list[tuple[str, float]]:
        names = map(floatToGoString, [*self._bounds, math.inf])
        return list(zip(names, accumulate(self._counts), strict=True))


class Histograms(dict[tuple[str, ...], list[Histogram]]):
    """By their labels' values, one histogram for each name. They are made when first asked for."""

    def __init__(
        self, texts: Mapping[str, str], labels: Sequence[str], bounds: Sequence[float]
    ) -> None:
        self._texts, self._labels, self._bounds = texts, labels, bounds

    def __missing__(self, labels: tuple[str, ...]) -> list[Histogram]:
        return self.setdefault(labels, [Histogram(self._bounds) for _ in self._texts])

    def collect(self) -> Iterator[Metric]:
        for place, (name, text) in enumerate(self._texts.items()):
            family = HistogramMetricFamily(name, text, labels=self._labels)
            for labels, histograms in self.items():
                family.add_metric(labels, histograms[place].buckets(), histograms[place].sum)
            yield family
