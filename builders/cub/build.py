"""`prepare cub-dg`: rebuild the four domains from CUB's photos, or take the authors' release."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from builders.cub import choices, inputs, original, release
from builders.cub.birds import DOMAINS, BirdList
from builders.cub.inputs import Images
from builders.cub.sheet import write_sheet
from builders.cub.store import Pictures, Recipe, Store, inspect
from builders.fetch.download import origin
from builders.options import Options
from builders.styles.models import STROKES, WHITEBOX_LICENCE, Style
from dgcli.core.errors import UserError
from dgcli.core.log import say, warn
from dgcli.core.messages import counted
from dgcli.core.progress import long_work
from dgcli.core.threads import in_threads
from dgcli.dataset.manifest import Dataset

if TYPE_CHECKING:
    from builders.styles.strokes.painter import Painter
    from builders.styles.stylist import Stylist

ALL_CLASSES = 200
ALL_BIRDS = 11_788

_LISTED_FAULTS = 20


def build(kind: str, options: Options, folder: Path) -> Dataset:
    choices.check_values(options)
    if options.release:
        choices.refuse_rebuild_flags(options)
    styles = choices.choose_styles(options)
    store = Store(folder)
    images = inputs.find_images(options, store) if options.source or options.release else None
    if images and images.is_release:
        dataset = _use_release(kind, options, images, store)
    else:
        dataset = _rebuild(kind, options, styles, images, store)
    write_sheet(dataset)
    shutil.rmtree(store.scratch, ignore_errors=True)
    return dataset


def _rebuild(kind: str, options: Options, styles: dict[str, Style], images: Images | None, store: Store) -> Dataset:
    from builders.styles.strokes.painter import Painter
    from builders.styles.stylist import Stylist, arithmetic
    from dgcli.core.devices import find_device, one_core_per_call

    say("Rebuilding CUB-DG: " + ", ".join(f"{domain} by {style}" for domain, style in styles.items()) + ".")
    if any(style.model == "whitebox" for style in styles.values()):
        say(WHITEBOX_LICENCE)
    # The small files come first, so that a dead link shows before a gigabyte has been fetched.
    files = inputs.style_files(styles, options, store.scratch)
    digests = {domain: style.digests(files) for domain, style in styles.items()}
    choices.refuse_identical(digests)
    device = find_device(options.device)
    with one_core_per_call():  # WCT measures its painting here
        networks = {domain: style.load(files) for domain, style in styles.items() if style.model != STROKES}
    captions = inputs.caption_archive(options)
    images = images or inputs.find_images(options, store)
    bird_list = inputs.add_captions(
        original.read_birds(images.root).first(options.classes), captions, store.scratch, options.encoding
    )
    bird_list, pictures = _check_images(bird_list, {"Photo": images.root / "images"}, options)
    photos = pictures["Photo"]

    recipes: dict[str, Recipe] = {"Photo": {}}
    for domain, style in styles.items():
        how = arithmetic(device) if domain in networks else {"precision": Painter.precision}
        recipes[domain] = {"model": style.model, "files": digests[domain], **how}
    wanted = {domain: ({**recipe, "size": options.size}, photos) for domain, recipe in recipes.items()}
    recipes = store.reopen(wanted, replace=options.replace)
    store.copy("Photo", photos)
    for domain in styles:
        if domain in networks:
            _style(domain, Stylist(networks[domain], device, rearranged="layers" in recipes[domain]), photos, store)
        else:
            _style(domain, Painter(device), photos, store)
    return replace(
        bird_list.as_dataset(kind, options.name, store.folder, store.root),
        variant=", ".join(["rebuilt", *_reductions(bird_list, photos), *choices.departures(styles)]),
        provenance={
            "source": origin(images.archive),
            "captions": origin(captions),
            "styles": {domain: str(style) for domain, style in styles.items()},
            "recipes": recipes,
        },
    )


def _use_release(kind: str, options: Options, images: Images, store: Store) -> Dataset:
    choices.refuse_rebuild_flags(options)
    say("Using the authors' release of CUB-DG, with its own splits.")
    say(WHITEBOX_LICENCE)
    root = images.root
    bird_list = release.read_birds(root).first(options.classes)
    bird_list, pictures = _check_images(bird_list, {domain: root / domain for domain in DOMAINS}, options)
    reductions = _reductions(bird_list, *pictures.values())
    if options.size or not images.archive.is_dir():
        store.reopen(
            {domain: ({"size": options.size}, pictures[domain]) for domain in DOMAINS}, replace=options.replace
        )
        for domain in DOMAINS:
            store.copy(domain, pictures[domain])
        root = store.root
    return replace(
        bird_list.as_dataset(kind, options.name, store.folder, root.absolute()),
        variant=", ".join(["release", *reductions]) if reductions else "",
        provenance={"source": origin(images.archive), "release": True},
    )


def _style(domain: str, stylist: "Stylist | Painter", photos: Pictures, store: Store) -> None:
    from dgcli.core.devices import one_core_per_call

    missing = store.missing(domain, photos)
    if not missing:
        say(f"{domain}: all {len(photos):,} images are already there.")
        return
    label, done = f"Styling {domain} on {stylist.device} in {stylist.precision}", len(photos) - len(missing)

    def style_batch(names: list[str]) -> int:
        for name, image in zip(names, stylist([missing[name].open() for name in names]), strict=True):
            store.save(domain, name, image)
        return len(names)

    batches = stylist.batches({name: photo.size for name, photo in missing.items()})
    with one_core_per_call(), long_work(label, "photo", len(photos), done, stylist.threads) as meter:
        for count in in_threads(style_batch, batches, stylist.threads):
            meter.advance(count)


def _check_images(
    bird_list: BirdList, folders: dict[str, Path], options: Options
) -> tuple[BirdList, dict[str, Pictures]]:
    """The birds whose images all decode, and those images by domain."""
    good, bad = inspect([folder / bird.name for folder in folders.values() for bird in bird_list.birds], options.size)
    if bad:
        faults = "\n  ".join([f"{counted(len(bad), 'image')} cannot be read:", *list(bad.values())[:_LISTED_FAULTS]])
        faults += "\n  ..." if len(bad) > _LISTED_FAULTS else ""
        if not options.skip_bad:
            raise UserError(f"{faults}\nUse a whole copy, or add --skip-bad to continue without those birds.")
        warn(f"{faults}\nThose birds are left out of every domain.")
    birds = [bird for bird in bird_list.birds if all(folder / bird.name in good for folder in folders.values())]
    usable = BirdList(bird_list.classes, birds, skipped=len(bird_list.birds) - len(birds))
    usable.check_splits()
    pictures: dict[str, Pictures] = {
        domain: {bird.name: good[folder / bird.name] for bird in birds} for domain, folder in folders.items()
    }
    return usable, pictures


def _reductions(bird_list: BirdList, *domains: Pictures) -> list[str]:
    """How a copy falls short of all the birds at full size."""
    reductions = []
    if len(bird_list.classes) != ALL_CLASSES:
        reductions.append(f"{len(bird_list.classes)} classes")
    elif len(bird_list.birds) + bird_list.skipped != ALL_BIRDS:
        reductions.append(f"{len(bird_list.birds):,} photos")
    if bird_list.skipped:
        reductions.append(f"{counted(bird_list.skipped, 'photo')} skipped")
    if shrunk := next((picture for pictures in domains for picture in pictures.values() if picture.shrunk), None):
        reductions.append(f"{min(shrunk.size)} px")
    return reductions
