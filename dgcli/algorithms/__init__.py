"""The training methods, one file each in `methods/`, and the names that a plug-in method imports."""

from dgcli.algorithms.base import Algorithm, Batch, LoggedValues, Loss, Needs, Outputs
from dgcli.algorithms.hparams import choice, hparam, log2, log10, uniform
from dgcli.algorithms.roles import Average, Penalty, Risk, Update

__all__ = [
    "Algorithm",
    "Average",
    "Batch",
    "LoggedValues",
    "Loss",
    "Needs",
    "Outputs",
    "Penalty",
    "Risk",
    "Update",
    "choice",
    "hparam",
    "log2",
    "log10",
    "uniform",
]
