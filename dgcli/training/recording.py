"""What a run's folder gets before training starts, and the checks around training that keep its result true."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from dgcli.algorithms.method_files import MethodError, files_of, pointing_at_method_files
from dgcli.config import no_effect
from dgcli.config.run_config import RunConfig
from dgcli.core import devices
from dgcli.core.errors import UserError
from dgcli.core.files import remove_partials
from dgcli.core.log import say, warn
from dgcli.runs.folder import RunFolder
from dgcli.runs.provenance import new_record
from dgcli.runs.records import InitialWeights, Purpose
from dgcli.training.results import reading_images
from dgcli.training.trainer import BatchTooSmall, Trainer, with_validation_images

_AUGMENT_FOLDER = "augment.file"
"""No method can have this name."""


def begin(run: RunFolder, asked: RunConfig, trainer: Trainer, purpose: Purpose, *, resumes: bool) -> list[str]:
    """Writes the record of a new run, or checks that of one that resumes. Shows and returns the early warnings.

    It takes a trainer that is already built, so that a `--restart` that is refused loses nothing. `asked` is
    its config as it was before the model search.
    """
    config = trainer.config
    model = trainer.model
    remove_partials(run.path)
    weights = InitialWeights(name=model.backbone_spec.name, digest=model.backbone_digest, head=trainer.head_digest)
    if not resumes:
        if run.record_file.exists():
            say("Restarting: the earlier model and results in this folder are replaced.")
            run.reset()
        runtimes = model.extractor.runtimes if model.extractor else ["torch"]
        machine = {
            "device": devices.describe(trainer.device),
            "threads": torch.get_num_threads(),
            "runtime": "+".join(dict.fromkeys(runtimes)),
        }
        run.write_record(new_record(asked, config, weights, machine, purpose, trainer.search))
    elif config.pretrained and run.record.weights["digest"] != weights["digest"]:
        raise UserError(f"The weights of {weights['name']} have changed since {run.path} began. Choose another --out.")
    if config.split == "stratified":
        run.write_near_copies(trainer.near_copies)
    for method, file in files_of(config.methods).items():
        file.copy_to(run.code_folder / method.name)
    if config.augment_file:
        config.augment_file.file.copy_to(run.code_folder / _AUGMENT_FOLDER)

    warnings = [
        *no_effect.before_training(config),
        *trainer.splits.warnings,
        *trainer.warnings,
    ]
    for warning in warnings:
        warn(warning)
    return warnings


@contextmanager
def guarding(run: RunFolder, trainer: Trainer) -> Iterator[None]:
    """Wraps training and scoring. It refuses images that change meanwhile, and removes a run that can never start."""
    config = trainer.config
    seen = with_validation_images(trainer.splits) if config.has_second_pass else trainer.splits
    try:
        with trainer.advising_on_memory(), pointing_at_method_files(), reading_images(run, config.dataset, seen):
            yield
    except (BatchTooSmall, MethodError):
        if trainer.learner.global_step == 0 and not trainer.is_in_second_pass:
            for method, file in files_of(config.methods).items():
                file.remove_from(run.code_folder / method.name)
            if config.augment_file:
                config.augment_file.file.remove_from(run.code_folder / _AUGMENT_FOLDER)
            run.discard()
        raise
