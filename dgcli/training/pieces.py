"""Whether a batch can be divided exactly, and how many images fit the backbone at once."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from dgcli.algorithms.learner import Learner
from dgcli.config.recipe import Recipe
from dgcli.core import devices
from dgcli.core.errors import UserError
from dgcli.core.group import Group
from dgcli.core.log import say
from dgcli.models.divider import draws_at_random
from dgcli.models.network import Network

_WORKSPACE = 1.6
"""The backward pass and the allocator need this much of what the forward pass keeps: 1.5 on a CPU, with ResNet-50."""
_COPIES_OF_WEIGHTS = 5
"""Still to be allocated: the gradient, a piece's gradient, Adam's two moments, and the half-precision weights."""
_COPIES_OF_BATCH = 6
"""The batches that are loaded ahead, and their augmentation."""
_USABLE = 0.9


class PieceTooLarge(devices.OutOfMemory):
    def __init__(self, message: str, smaller: int) -> None:
        super().__init__(message, smaller)
        self.smaller = smaller

    def __str__(self) -> str:
        return self.args[0]


def divide_batches(
    recipe: Recipe, learner: Learner, batch_size: int, group: Group | None, piece_size: int | None
) -> list[str]:
    """Set the learner up for the group and for this device's memory. Gives warnings for the run's result."""
    if group:
        _check_sharing(recipe, learner.network, batch_size, group.size)
        say(f"{group.size} processes share each batch of {batch_size} images.")
    images, asked = _own_images(batch_size, group), recipe.execution.piece_size if piece_size is None else piece_size
    sharers = group.size if group and learner.device.type == "cpu" else 1
    size = _choose_piece_size(recipe, learner, images, asked, sharers)
    if group:
        in_pieces, negated_smallest = group.largest(size, -(size or images))
        size = -negated_smallest if in_pieces else 0
    if size:
        say(f"The backbone takes {images} images in pieces of {size}, which gives the same gradient.")
    learner.divide(group, size)
    if (group or size) and draws_at_random(learner.network.featurizer):
        return [f"{recipe.settings.backbone} has dropout inside, whose draws depend on piece_size and --devices."]
    return []


def _own_images(batch_size: int, group: Group | None) -> int:
    return math.ceil(batch_size / (group.size if group else 1))


def _hooks_whole_batch(recipe: Recipe) -> str | None:
    labels = (method.label for method, needs in recipe.needs if needs.inner_layers and not method.probes_pieces)
    return next((f"{label} reaches into inner layers for the whole batch at once." for label in labels), None)


def _check_sharing(recipe: Recipe, network: Network, images: int, processes: int) -> None:
    if hooked := _hooks_whole_batch(recipe):
        raise UserError(f"{hooked} Train it on one device.")
    if images < processes:
        raise UserError(f"A batch of {images} images cannot be shared among {processes} processes. Use fewer.")
    if network.has_live_batch_norm and (recipe.execution.activation_checkpointing or recipe.execution.compile):
        raise UserError(
            "Batch norm that is not frozen shares its statistics among the processes, which activation_checkpointing "
            "and compile would bypass. Leave those out."
        )


def _obstacle(recipe: Recipe, network: Network) -> str | None:
    """Why pieces would not give the whole batch's gradient, with what saves memory in their place."""
    if recipe.settings.frozen:
        return "A frozen backbone's features are cached, and need no pieces. Lower --batch-size."
    smaller = "a lower --batch-size or --image-size"
    if hooked := _hooks_whole_batch(recipe):
        return f"{hooked} Use {smaller}."
    if not network.has_live_batch_norm:
        return None
    same = "--devices N gives"
    if not any(needs.inner_layers for _, needs in recipe.needs):
        same = "--set activation_checkpointing=true and --devices N each give"
    can_freeze = recipe.settings.pretrained and not any(needs.batch_norm for _, needs in recipe.needs)
    return (
        f"Batch norm is not frozen, so it needs the whole batch at once. {same} the same gradient in less memory on a "
        f"device. What changes the result, and also helps: {'--set freeze_bn=true, or ' * can_freeze}{smaller}."
    )


def _choose_piece_size(recipe: Recipe, learner: Learner, images: int, asked: int | None, sharers: int) -> int:
    """For `images` in a step, in memory that `sharers` processes divide. 0 is all of them at once."""
    network = learner.network
    if reason := _obstacle(recipe, network):
        if asked:
            raise UserError(f"piece_size={asked} cannot apply to this run. {reason}")
        return 0
    if asked is not None:
        return asked
    shape, free = learner.sources.input_shape, devices.free_memory(learner.device) / sharers
    trial = network.class_weights.new_zeros(2, *shape)
    weights = sum(parameter.nbytes for parameter in network.parameters() if parameter.requires_grad)
    room = _USABLE * free - _COPIES_OF_WEIGHTS * weights - _COPIES_OF_BATCH * images * trial[0].nbytes
    each = _WORKSPACE * _kept_for_backward(network, trial)
    if images * each <= room:
        return 0
    size = math.ceil(images / math.ceil(images / max(int(room / each), 1)))  # as equal as they can be
    say(
        f"A step needs about {images * each / 2**30:.1f} GiB at once, and {learner.device} has {free / 2**30:.1f} free."
    )
    return size


def _kept_for_backward(network: Network, images: Tensor) -> int:
    """Bytes for each image: what a pass of two keeps, less what a pass of one keeps, which cancels the weights."""
    if network.context is not None:
        images = torch.cat([images, images[:, :1]], 1)

    def kept(count: int) -> int:
        tensors: dict[int, Tensor] = {}

        def note(tensor: Tensor) -> None:
            base = tensor if tensor._base is None else tensor._base
            tensors[id(base)] = base

        with (
            torch.autograd.graph.saved_tensors_hooks(note, lambda _: images),
            devices.autocast(images.device, network.precision),
        ):
            network.featurizer.forward(images[:count])  # not through torch.compile, which would compile these sizes
        total = sum(tensor.nbytes for tensor in tensors.values())
        tensors.clear()
        return total

    return kept(2) - kept(1)


@contextmanager
def advising_on_memory(recipe: Recipe, learner: Learner, batch_size: int) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not devices.is_out_of_memory(error):
            raise
        raise _out_of_memory(recipe, learner, _own_images(batch_size, learner.divider.group)) from None


def _out_of_memory(recipe: Recipe, learner: Learner, images: int) -> devices.OutOfMemory:
    start, size = f"{learner.device} ran out of memory", learner.divider.piece_size
    if reason := _obstacle(recipe, learner.network):
        return devices.OutOfMemory(f"{start}. {reason}")
    if recipe.execution.piece_size == 0:
        return devices.OutOfMemory(f"{start}. Leave out piece_size=0, and the batch goes through in pieces.")
    if (smaller := min(size or images, images) // 2) == 0:
        return devices.OutOfMemory(
            f"{start}, even with one image at a time in the backbone. Stop whatever else uses that memory, or choose a "
            "smaller --backbone, --image-size or --batch-size."
        )
    manner = f"pieces of {size}" if size else "the whole batch"
    return PieceTooLarge(f"{start} with {manner}. --set piece_size={smaller} gives the same gradient.", smaller)
