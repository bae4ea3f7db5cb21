"""`RunConfig`: everything that defines a run."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

from dgcli.algorithms import registry
from dgcli.algorithms.augment_file import AugmentFile, is_augment_file
from dgcli.algorithms.base import Algorithm, Needs
from dgcli.algorithms.code import code_digest, digest_of_sources
from dgcli.algorithms.hparams import fields_of, hparam
from dgcli.config.request import Request
from dgcli.core.files import digest_of
from dgcli.core.names import find, shown_label
from dgcli.data.transforms import AUGMENTATIONS, SMALLEST_CROP, Transform
from dgcli.dataset.manifest import Dataset
from dgcli.dataset.protocols import protocol_of
from dgcli.models.backbone_names import backbone_parts, local_digests

AUTO = "auto"


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """Everything that defines a run. `resolve` makes one from a `Request`, and a run stores it in `run.json`.

    The fields from `backbone` on are the settings. Presets and `--set` fill them, and `dgcli list settings` shows their
    help. The hyper-parameters, which a random search may draw and which depend on the methods, are in `hparams`.
    """

    request: Request
    dataset: Dataset = field(repr=False)
    methods: list[type[Algorithm]]
    preset: str
    seed: int
    sources: list[str]
    targets: list[str]
    hparams: dict[str, Any]
    """The hyper-parameters: those of every method, such as `lr` and `batch_size`, and those of this run's methods."""
    overrides: dict[str, Any]
    """The settings and hyper-parameters that flags changed, or kept out of the random search."""

    backbone: str = hparam(
        "resnet50.tv_in1k",
        "The network: a timm name, open_clip:MODEL/TAG, hf:REPO, tiny-cnn, mnist-cnn, a path, or auto.",
    )
    pretrained: bool = hparam(True, "Start from the backbone's published weights.")
    frozen: bool | None = hparam(
        False,
        "Freeze the backbone, and train an adapter and the head on its cached features. none lets the model search "
        "choose.",
    )
    image_size: int = hparam(224, "Side of the network's input, in pixels.", ge=8, le=4096)
    steps: int = hparam(5001, "Number of training steps.", ge=1)
    eval_every: int = hparam(300, "Steps between evaluations.", ge=1)
    selection_metric: Literal["accuracy", "balanced_accuracy"] = hparam(
        "accuracy",
        "What training, selection, the model search and abstaining aim at. On WILDS, accuracy stands for the dataset's "
        "own metric.",
    )
    selection_margin: float = hparam(
        0.0, "Select the last step whose validation score is within this of the best; 0 takes the first best.", lt=1
    )
    holdout_fraction: float = hparam(0.2, "Share of each source kept for validation.", gt=0, lt=1)
    split: Literal["published", "stratified"] = hparam(
        "published",
        "published is the benchmark's own split. stratified keeps copies, near copies and groups of training images "
        "out of validation and test, and puts every class on both sides of the validation split.",
    )
    augmentation: Transform = hparam("domainbed", "How images are cropped, resized and augmented.")
    augment: str = hparam(
        "default",
        f"Vary training images by these, joined with +: {', '.join(AUGMENTATIONS)}. Or none, or a .py file. default "
        "is what the setting augmentation does.",
        only="fine-tuning",
    )
    center_crop: float = hparam(
        1.0, "The share of an image's width and height that the model sees.", ge=SMALLEST_CROP, le=1, only="fine-tuning"
    )
    views: int = hparam(
        1,
        "Average each prediction over 1, 2, 4 or 8 views: with the mirror image, upside down, and turned.",
        only="fine-tuning",
    )
    safe_augmentation: bool = hparam(
        False, "Leave out flips, turns, hue shifts and greyscale, which can change a label.", only="fine-tuning"
    )
    augment_validation: bool = hparam(False, "Validate on augmented images, as DomainBed does.", only="fine-tuning")
    freeze_bn: bool = hparam(True, "Keep batch norm's pretrained running statistics.", only="fine-tuning")
    optimizer: Literal["adam", "adamw", "sgd"] = hparam(
        "adam", "The optimizer: adam, sgd with momentum 0.9, or adamw, whose weight_decay spares biases and norms."
    )
    clip_norm: float = hparam(0.0, "Clip the gradient to this norm; 0 does not.")
    layer_decay: float = hparam(
        1.0, "Each block's learning rate, as a share of the next block's.", gt=0, le=1, only="fine-tuning"
    )
    linear_probe: bool = hparam(
        False, "LP-FT: start fine-tuning from a head that was fitted to the backbone's features.", only="fine-tuning"
    )
    wise_ft: float = hparam(
        0.0, "WiSE-FT: the share of the initial weights that is mixed into the final ones.", lt=1, only="fine-tuning"
    )
    schedule: Literal["constant", "cosine", "decay"] = hparam(
        "constant", "The learning rate schedule: constant, cosine, or decay by 0.96 each epoch."
    )
    warmup_steps: int = hparam(0, "The learning rate rises linearly over these first steps.")
    epochs: int = hparam(0, "WILDS: passes over the data, in place of steps and eval_every.")
    groups_per_batch: int = hparam(2, "WILDS: groups in a batch, for methods that compare groups.", ge=1)
    adapter_width: int = hparam(128, "Hidden units of the adapter on frozen features.", ge=1, only="frozen")
    lora_rank: int = hparam(0, "Fine-tune a ViT through LoRA of this rank; 0 tunes all of it.", only="fine-tuning")
    tuned_blocks: int = hparam(
        0, "Fine-tune only the backbone's last so many blocks or stages; 0 tunes all of it.", only="fine-tuning"
    )
    depth: int = hparam(0, "Keep only the first so many blocks of an hf: transformer; 0 keeps all.", only="fine-tuning")
    pooling: Literal["backbone", "patches"] = hparam(
        "backbone",
        "The features: the backbone's own, or with patches, also a plain and a centre-weighted mean of its patches.",
        only="fine-tuning",
    )
    head_init: Literal["random", "class-names", "auto"] = hparam(
        "random",
        "The head's initial weights: random, class-names (their text embeddings, from SigLIP or open_clip), "
        "or auto (the model search chooses).",
    )
    prompts: str | None = hparam(
        None,
        "Your own prompts for a head from the class names, separated by |. {} stands for a class's name, and {text} "
        "for its description from `prepare --class-texts`.",
    )
    l2_sp: float | None = hparam(
        None,
        "Weight decay towards the initial weights (L2-SP); none is off, unless the model search chooses it.",
        only="frozen",
    )
    model_search: bool = hparam(
        False,
        "Before training, try recipes on the sources, and take the best for whatever the flags leave open.",
    )
    minutes: float | None = hparam(
        None,
        "About how long the model search and training may take. none plans for 20, and allows a large frozen backbone "
        "longer if it is the best.",
        gt=0,
        le=100_000,
    )
    init_seed: int | None = hparam(None, "A separate seed for the initial weights. Runs that share it can be merged.")
    paired: bool = hparam(False, "Give every method ERM's seed, and so the same initial weights and batches.")
    refit_generator: bool = hparam(False, "Make `explain` fit its own sentence model, in place of GVRT's generator.")
    precision: Literal["auto", "float32", "bfloat16", "float16"] = hparam(
        "auto", "The backbone's precision; auto takes half precision where the hardware has it."
    )
    runtime: Literal["torch", "auto", "openvino"] = hparam(
        "torch", "What computes frozen features; auto takes OpenVINO on a CPU, if that saves time.", only="frozen"
    )
    image_cache: Literal["exact", "auto", "none", "native", "resized"] = hparam(
        "exact",
        "The cache of decoded images holds them at their native size, resized, or none. exact and auto choose among "
        "these; exact resizes only images far larger than image_size.",
        only="fine-tuning",
    )
    micro_batch_size: int | None = hparam(
        None,
        "Images in the backbone at once. none fits it to the free memory, and 0 takes the whole batch.",
        only="fine-tuning",
    )
    activation_checkpointing: bool = hparam(False, "Save memory by recomputing activations.", only="fine-tuning")
    compile: bool = hparam(False, "Run the backbone through torch.compile.", only="fine-tuning")

    @property
    def algorithm(self) -> str:
        """The methods' names, such as `ridg+swad`."""
        return "+".join(method.name for method in self.methods)

    @property
    def stored_label(self) -> str:
        """The methods' labels as DomainBed spells them, from which the seed is derived."""
        return "+".join(method.label for method in self.methods)

    @property
    def label(self) -> str:
        """The methods' labels as people write them, such as `RIDG+SWAD`."""
        return shown_label(self.stored_label)

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that the result depends on, by name."""
        return {name: getattr(self, name) for name in SETTINGS if name not in EXECUTION_SETTINGS}

    @property
    def values(self) -> dict[str, Any]:
        """Those settings, and the hyper-parameters."""
        return self.settings | self.hparams

    @cached_property
    def needs(self) -> dict[type[Algorithm], Needs]:
        """What each method needs, given its hyper-parameters."""
        return {method: method.needs_for(method.hparams_from(self.hparams)) for method in self.methods}

    @property
    def has_second_pass(self) -> bool:
        """Whether training is repeated with the validation images, as ERM++ can."""
        return any(needs.second_pass for needs in self.needs.values())

    @property
    def sees_target(self) -> bool:
        """Whether a method learns from the target's unlabelled images."""
        return any(needs.target for needs in self.needs.values())

    @property
    def compares_domains(self) -> bool:
        """Whether a method treats the sources apart, so that a WILDS batch must be drawn by group."""
        return any(needs.per_domain or needs.sources > 1 or needs.target for needs in self.needs.values())

    @property
    def groups_per_step(self) -> int | None:
        """On WILDS, the groups in a batch, or 1 for a batch that ignores them. Elsewhere None, for every source."""
        return protocol_of(self.dataset).groups_per_step(self.compares_domains, self.groups_per_batch)

    @property
    def images_per_domain(self) -> int:
        """How many images a batch takes from each of its sources or groups."""
        return self.hparams["batch_size"] // (self.groups_per_step or 1)

    @property
    def is_balanced(self) -> bool:
        """Whether every class counts equally, whatever its number of images."""
        return self.selection_metric == "balanced_accuracy"

    @cached_property
    def augment_file(self) -> AugmentFile | None:
        """The user's own augmentation, if `augment` names a file."""
        return AugmentFile(self.augment) if is_augment_file(self.augment) else None

    @cached_property
    def code(self) -> dict[str, str]:
        """Digests of what can be edited under an unchanged name: the user's code, and models on the disk."""
        digests = {}
        if self.augment_file:
            digests[self.augment] = digest_of_sources(self.augment_file.file.sources.values()) or ""
        for method in self.methods:
            digest = code_digest(method)
            if digest:
                digests[method.name] = digest
        for model in (*backbone_parts(self.backbone), self.hparams.get("text_encoder") or ""):
            files = local_digests(model) if model else None
            if files:
                digests[model] = digest_of(files)[:12]
        return digests

    @property
    def digest(self) -> str:
        """The run's identity, which names its folder.

        It leaves out what the machine or the preset chose, so that a command finds its run on another machine, and
        after an upgrade.
        """
        request = self.request
        chosen_preset = self.preset if request.preset else None
        identity = [self.dataset.fingerprint, self.algorithm, request.draw, request.track_target, chosen_preset]
        identity += [self.overrides, self.sources, self.targets, self.seed]
        if self.code:
            identity.append(self.code)
        return digest_of(identity)

    def with_values(self, values: Mapping[str, Any]) -> Self:
        """Returns the config with other values for some settings and hyper-parameters, which are not checked."""
        settings = {name: value for name, value in values.items() if name in SETTINGS}
        hparams = {name: value for name, value in values.items() if name not in SETTINGS}
        return replace(self, hparams=self.hparams | hparams, **settings)

    def to_dict(self) -> dict[str, Any]:
        """Returns the config as the fields of `run.json`."""
        dataset_fields = ("name", "kind", "protocol", "variant", "fingerprint", "classes", "domains")
        return {
            "request": self.request,
            "algorithm": self.algorithm,
            "algorithm_label": self.stored_label,
            "preset": self.preset,
            "trial": self.request.trial,
            "draw": self.request.draw,
            "seed": self.seed,
            "sources": self.sources,
            "targets": self.targets,
            "settings": self.settings,
            "hparams": self.hparams,
            "overrides": self.overrides,
            "transductive": any(method.transductive for method in self.methods),
            **({"saw_target": True} if self.sees_target else {}),
            "dataset": {name: getattr(self.dataset, name) for name in dataset_fields},
            "code": self.code,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any], dataset: Dataset) -> Self:
        """Returns the config that `to_dict` stored, whatever its preset says today, with today's code and dataset."""
        request: Request = stored["request"]
        settings = {name: value for name, value in stored["settings"].items() if name in SETTINGS}
        for key, value in request.overrides.items():
            name = find(key, EXECUTION_SETTINGS)
            if name:
                settings[name] = SETTINGS[name].parse(value)
        return cls(
            request=request,
            dataset=dataset,
            methods=registry.parse(request.algo or stored["algorithm"]),
            preset=stored["preset"],
            seed=stored["seed"],
            sources=stored["sources"],
            targets=stored["targets"],
            hparams=stored["hparams"],
            overrides=stored["overrides"],
            **settings,
        )


SETTINGS = {name: setting for name, setting in fields_of(RunConfig).items() if setting.help}

EXECUTION_SETTINGS = ("micro_batch_size", "activation_checkpointing", "compile")
"""These change how a step is computed, not its result, so a run may resume with other values."""
