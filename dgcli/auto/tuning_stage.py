"""The model search's fine-tuning candidates: probes frame and augment them, and short trials race them."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from dgcli.auto.candidates import FINE_TUNING, Tunable
from dgcli.auto.patch_probes import PatchProbes
from dgcli.auto.planner import (
    FEWEST_STEPS,
    LOADING_SECONDS,
    TRIAL_SCORED_IMAGES,
    WISE_FT,
    Averaging,
    Planner,
    Racer,
    schedule,
)
from dgcli.auto.scoreboard import TIED_ERROR, Score, Scoreboard
from dgcli.config.run_config import AUTO, RunConfig
from dgcli.core.log import say
from dgcli.dataset.splits import Splits
from dgcli.models.backbones import identity_of
from dgcli.models.hub import Unloadable
from dgcli.runs.records import LabelCheck

RunTrial = Callable[[RunConfig, Splits, list[Averaging]], list[Tensor] | None]
"""Trains a config, and returns its logits for the validation images under each averaging, or None if it diverges."""

_CROPS = (1.0, 0.75, 0.6)
"""No tighter, since a new domain may show its objects larger than any source does."""
_AUGMENTATIONS = ("flip", "rotate", "turn", "zoom", "light", "stain", "blur", "noise")
_MILD_AUGMENTATIONS = ("light", "noise")
"""A label that these could change is one that a probe would read."""
_SAFE_AUGMENTATIONS = ("zoom", "light", "blur", "noise")
"""Those that `safe_augmentation` allows."""

# Shares of the whole budget.
_PROBE_SHARE = 0.015
_LARGE_PROBE_SHARE = 0.04
_RACE_SHARE = 0.25

_PROBE_IMAGES = 600
_LABEL_IMAGES = 300
_FEWEST_IMAGES = 60
_IMAGES_PER_CLASS = 10
_RACERS = 3


class TuningStage:
    """Chooses a fine-tuning recipe. Call `first_probe` and then `race`, whose winner the `planner` gives its steps.

    Attributes:
        label_checks: What each augmentation did to the label, once `race` has run.
    """

    def __init__(self, board: Scoreboard, networks: list[Tunable]) -> None:
        self.board = board
        self.probes = PatchProbes(board)
        self.label_checks: dict[str, LabelCheck] = {}
        self.planner = Planner(board)
        self._given = self.planner.given
        self._untried = list(networks)

    def first_probe(self) -> Racer | None:
        """Probes the cheapest network that can be loaded, on ever smaller central crops for as long as that helps."""
        while self._untried:
            network = self._untried.pop(0)
            count = self._affordable(_PROBE_IMAGES, _PROBE_SHARE, network)
            best = self._probe(network, {}, count)
            if best is None:
                continue
            is_fixed = self._given.keys() & {"center_crop", "augmentation"}
            for crop in () if is_fixed else _CROPS[1:]:
                cropped = self._probe(network, {"center_crop": crop}, count)
                if cropped is None or cropped.score.accuracy < best.score.accuracy + TIED_ERROR:
                    break
                best = cropped
            return best
        return None

    def race(self, first: Racer, run_trial: RunTrial) -> Racer | None:
        """Chooses the augmentation, fine-tunes the promising networks briefly, and returns the winner.

        Each round leaves out another fold. It drops the networks that are clearly behind, and ends with the time.
        There is no winner if every trial diverges.
        """
        board = self.board
        augment = self.augmentation(first)
        racers = [replace(racer, settings=racer.settings | augment) for racer in self._promising(first)]
        if any(check.keeps_label is None for check in self.label_checks.values()):  # then only a trial can tell
            racers.insert(1, replace(first, settings=racers[0].settings | _augment(self.label_checks)))
        results: list[list[Score]] = [[] for _ in racers]
        alive = [number for number, racer in enumerate(racers) if self.planner.trial_steps(racer) >= FEWEST_STEPS]
        if not alive:  # there is no time for a trial
            return racers[0]
        deadline = board.budget.spent + _RACE_SHARE * board.budget.seconds
        for round_number, fold in enumerate(board.sample.folds_by_coverage()):
            cost = sum(self.planner.trial_seconds(racers[number]) for number in alive)
            if round_number and (len(alive) < 2 or board.budget.spent + cost > deadline):
                break
            for number in list(alive):
                scores = self._trial(racers[number], fold, run_trial)
                if scores:
                    results[number] = _pooled(board, results[number], scores)
                else:
                    alive.remove(number)
            plain = [results[number][0] for number in alive]
            alive = [n for n in alive if not any(board.is_clearly_better(other, results[n][0]) for other in plain)]
        if not alive:
            return None
        winner = alive[0]
        return replace(racers[winner], settings=self._best_averaging(results[winner]), score=results[winner][0])

    def _probe(self, network: Tunable, settings: dict[str, Any], count: int) -> Racer | None:
        board = self.board
        if network.backbone in board.unloadable:
            return None
        batch_size = self.planner.batch_size(len(board.config.sources))
        settings = FINE_TUNING | network.settings | {"center_crop": 1.0, "batch_size": batch_size} | settings
        if self._given.get("head_init") == "class-names":  # which takes the place of a probe, on the whole network
            settings |= {"linear_probe": False, "pooling": "backbone", "depth": 0}
        settings |= {name: value for name, value in self._given.items() if name in settings}
        try:
            score = self.probes.score(self.planner.configured(settings), count, settings)
        except Unloadable as error:
            if board.config.backbone != AUTO and not self._untried:
                raise
            board.note_unloadable(network.backbone, error)
            return None
        board.budget.spent += board.budget.of_images(count, network.gmacs) + LOADING_SECONDS
        return Racer(network, settings, board.record(score))

    def _affordable(self, wanted: int, share: float, network: Tunable) -> int:
        sample = self.board.sample
        per_class = _IMAGES_PER_CLASS * len(sample.classes)
        affordable = max(self.board.budget.images_within(share, network.gmacs), _FEWEST_IMAGES, per_class // 2)
        return min(len(sample.rows), max(wanted, per_class), affordable)

    def augmentation(self, racer: Racer) -> dict[str, str]:
        """Returns the setting `augment` with all that keeps the label, unless the flags have chosen."""
        if self._given.keys() & {"augment", "augmentation"} or not self._given.get("data_augmentation", True):
            return {}
        board = self.board
        config = self.planner.configured(racer.settings)
        count = self._affordable(_LABEL_IMAGES, _PROBE_SHARE, racer.network)
        names = [name for name in _AUGMENTATIONS if name != "stain" or self.probes.has_colour()]
        if not board.sample.by_source:  # one source has one texture, which the network would otherwise rely on
            names.append("texture")
        if self._given.get("safe_augmentation"):
            names = list(_SAFE_AUGMENTATIONS)
        self.label_checks = self.probes.label_checks(config, count, names)
        board.budget.spent += (1 + len(self.label_checks)) * board.budget.of_images(count, racer.network.gmacs)
        if self.label_checks["light"].keeps_label is None:
            say("  A probe cannot read the label, so it cannot tell which augmentations keep it.")
            return _augment(_MILD_AUGMENTATIONS)
        for verdict, keeps in (("keep", True), ("may change", False)):
            checks = {name: check for name, check in self.label_checks.items() if check.keeps_label == keeps}
            if checks:
                figures = ", ".join(f"{name} {check.augmented:.0%}" for name, check in checks.items())
                plain = self.label_checks["light"].plain
                say(f"  These {verdict} the label, going by a probe that scores {plain:.0%} without them: {figures}")
        return _augment([name for name in names if self.label_checks[name].keeps_label])

    def _promising(self, first: Racer) -> list[Racer]:
        """Returns the networks to race: those that cost what the first does, and larger ones that probe better."""
        racers = [first]
        for network in filter(self.planner.can_train, self._untried):
            is_larger = network.gmacs > 2 * first.network.gmacs
            count = min(self._affordable(_PROBE_IMAGES, _LARGE_PROBE_SHARE, network), first.score.candidate.images)
            racer = self._probe(network, {"center_crop": first.settings["center_crop"]}, count)
            if racer is None:
                continue
            its_error, first_error = self.board.errors(racer.score, first.score)
            if not is_larger or its_error <= first_error:
                racers.append(racer)
        leaders = sorted(racers[1:], key=lambda racer: -racer.score.accuracy)[: _RACERS - 1]
        return [first, *(racer for racer in racers[1:] if racer in leaders)]

    def _trial(self, racer: Racer, fold: int, run_trial: RunTrial) -> list[Score]:
        """Returns a score for each averaging, the plain network's first. The list is empty if training diverged."""
        board = self.board
        settings = racer.settings | schedule(self.planner.trial_steps(racer))
        averagings = self.planner.averagings(racer)
        positions = np.flatnonzero(board.sample.folds == fold)[:TRIAL_SCORED_IMAGES]
        splits = board.sample.splits_without(fold, positions, board.config.dataset)
        of_trial = {"wise_ft": WISE_FT, "batch_size": self.planner.batch_size(len(splits.train))}
        config = self.planner.configured(settings | of_trial).with_values(schedule(settings["steps"]))

        def compute() -> list[Score]:
            all_logits = run_trial(config, splits, averagings) or []
            scores = []
            for (wise_ft, views), logits in zip(averagings, all_logits, strict=False):
                recipe = settings | {"wise_ft": wise_ft, "views": views}
                known = logits[:, board.sample.class_numbers]
                scores.append(board.score(known, positions, backbone=config.backbone, kind="trial", settings=recipe))
            return scores

        board.budget.spent += self.planner.trial_seconds(racer)
        recipe = [identity_of(config.backbone), config.settings, config.hparams, config.code]
        say(f"  Fine-tuning {config.backbone} without {board.sample.fold_names[fold]}, with augment={config.augment}")
        scores = board.measure(["trial", board.sample.sources_digest, recipe, fold, averagings], list[Score], compute)
        if not scores:
            say("  It diverged.")
        return [board.record(score) for score in scores]

    def _best_averaging(self, scores: list[Score]) -> dict[str, Any]:
        """Returns the recipe with its averaging. Views that keep the label rarely harm, but WiSE-FT often does."""
        plain, *others = scores
        settings = dict(plain.candidate.settings)
        for score in others:
            tried = score.candidate.settings
            if tried["views"] != plain.candidate.settings["views"]:
                if not self.board.is_clearly_better(plain, than=score):
                    settings["views"] = tried["views"]
            elif self.board.is_clearly_better(score, than=plain):
                settings["wise_ft"] = tried["wise_ft"]
        return settings


def _augment(names: Collection[str]) -> dict[str, str]:
    """Returns the setting for these augmentations. A rotation by any angle includes the quarter turns."""
    kept = [name for name in names if name != "turn" or "rotate" not in names]
    return {"augment": "+".join(kept) or "none"}


def _pooled(board: Scoreboard, earlier: list[Score], latest: list[Score]) -> list[Score]:
    """Returns each averaging's score on the images of all the rounds so far."""
    return [board.joined(*pair) for pair in zip(earlier, latest, strict=True)] if earlier else latest
