"""Empirical risk minimization."""

from dgcli.algorithms.roles import Penalty


class ERM(Penalty):
    name, label, paper = "erm", "ERM", "Vapnik, 1998"
    summary = "Plain cross-entropy on all sources: the baseline."
