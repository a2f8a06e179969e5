"""Histograms in plain numbers: one thread counts, and the library's would take locks for each."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

from prometheus_client import Metric
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from ...cext.sums import Histogram


class Histograms(dict[tuple[str, ...], list[Histogram]]):
    """By their labels' values, one histogram for each name. They are made when first asked for."""

    def __init__(
        self, texts: Mapping[str, str], labels: Sequence[str], bounds: Sequence[float]
    ) -> None:
        self._texts, self._labels, self._bounds = texts, labels, bounds

    def __missing__(self, labels: tuple[str, ...]) -> list[Histogram]:
        return self.setdefault(labels, [Histogram(self._bounds) for _ in self._texts])

    def collect(self) -> Iterator[Metric]:
        bounds = list(map(floatToGoString, [*self._bounds, math.inf]))
        for place, (name, text) in enumerate(self._texts.items()):
            family = HistogramMetricFamily(name, text, labels=self._labels)
            for labels, histograms in self.items():
                buckets = zip(bounds, accumulate(histograms[place].counts()), strict=True)
                family.add_metric(labels, list(buckets), histograms[place].sum)
            yield family
