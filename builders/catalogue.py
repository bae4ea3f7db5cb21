"""The datasets that `dgcli prepare` knows. Importing this loads none of their builders."""

from dataclasses import dataclass

_ALWAYS = ("name", "captions", "class_texts", "verify", "skip_bad", "columns", "encoding")
_DOWNLOADED = (*_ALWAYS, "source", "urls")
_STYLED = ("weights", "art", "paint", "cartoon", "art_style", "paint_style", "cartoon_style", "device")


@dataclass(frozen=True)
class Builder:
    kind: str
    label: str
    summary: str
    module: str
    """Has `build(kind, options, folder) -> Dataset`."""
    accepts: tuple[str, ...]
    """Fields of `Options`."""


def _domainbed(kind: str, label: str, summary: str) -> Builder:
    return Builder(kind, label, summary, "builders.domainbed.build", _DOWNLOADED)


def _mnist(kind: str, label: str, summary: str) -> Builder:
    return Builder(kind, label, summary, "builders.mnist.build", _DOWNLOADED)


def _wilds(kind: str, label: str, summary: str) -> Builder:
    return Builder(kind, label, summary, "builders.wilds.build", _DOWNLOADED)


BUILDERS = {
    builder.kind: builder
    for builder in (
        Builder(
            "cub-dg",
            "CUB-DG",
            "200 bird species with captions, as photos, art, paintings and cartoons",
            "builders.cub.build",
            (*_DOWNLOADED, *_STYLED, "size", "classes", "release", "replace"),
        ),
        Builder(
            "folder",
            "Your own",
            "Your images, from a folder, an archive or a table",
            "builders.own.build",
            (*_ALWAYS, "source", "tables", "literal"),
        ),
        Builder(
            "demo", "Demo", "Generated birds in four styles, with captions; needs no network", "builders.demo", _ALWAYS
        ),
        _domainbed("pacs", "PACS", "7 classes as photos, art paintings, cartoons and sketches"),
        _domainbed("vlcs", "VLCS", "5 classes from four photo collections"),
        _domainbed("office-home", "OfficeHome", "65 everyday objects as art, clip art, product shots and photos"),
        _domainbed("terra-incognita", "TerraIncognita", "10 classes from four camera traps"),
        _domainbed("domain-net", "DomainNet", "345 classes in six styles"),
        _mnist("colored-mnist", "ColoredMNIST", "Low or high digits, whose colour misleads in one of three domains"),
        _mnist("rotated-mnist", "RotatedMNIST", "10 digits at six angles"),
        _wilds("iwildcam", "iWildCam", "WILDS: 182 species across camera traps"),
        _wilds("camelyon17", "Camelyon17", "WILDS: tumour or normal tissue across five hospitals"),
        _wilds("rxrx1", "RxRx1", "WILDS: 1,139 genetic treatments across batches of cell images"),
        _wilds("fmow", "FMoW", "WILDS: 62 land uses in satellite images across years and regions"),
    )
}
