"""Empirical risk minimisation."""

from dgcli.algorithms.base import Algorithm


class ERM(Algorithm):
    name, label, paper = "erm", "ERM", "Vapnik, 1998"
    summary = "Plain cross-entropy on all sources: the baseline."
