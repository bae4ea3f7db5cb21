"""The nine published datasets at a tiny size, as their publishers lay them out.

`miniature(kind, folder)` writes the downloads into `folder`, and returns what --from takes: the archive, or `folder`
where a dataset has several files. `address(server, kind, folder)` serves them, and returns what --url takes.
"""

import csv
import functools
import io
import itertools
import json
import random
import tarfile
import zipfile

from PIL import Image

DOMAINS = {
    "pacs": ["art_painting", "cartoon", "photo", "sketch"],
    "vlcs": ["Caltech101", "LabelMe", "SUN09", "VOC2007"],
    "office-home": ["Art", "Clipart", "Product", "Real World"],
    "terra-incognita": ["location_100", "location_38", "location_43", "location_46"],
    "domain-net": ["clipart", "infograph", "painting", "quickdraw", "real", "sketch"],
}
CLASSES = {
    "pacs": ["dog", "elephant", "giraffe", "guitar", "horse", "house", "person"],
    "vlcs": ["bird", "car", "chair", "dog", "person"],
    "office-home": ["Alarm_Clock", "Bike", "TV", "Table", "Webcam"],
    "terra-incognita": ["bird", "cat", "empty", "raccoon", "squirrel"],
    "domain-net": ["The_Eiffel_Tower", "cell_phone", "cello", "t-shirt", "zigzag"],
}
PER_CLASS = 2
WILDS_FOLDERS = {
    "iwildcam": "iwildcam_v2.0",
    "camelyon17": "camelyon17_v1.0",
    "rxrx1": "rxrx1_v1.0",
    "fmow": "fmow_v1.1",
}
KINDS = [*DOMAINS, *WILDS_FOLDERS]


@functools.cache
def picture(name):
    """A small image that differs for every name, in the format that the name says."""
    content = io.BytesIO()
    image = Image.frombytes("RGB", (4, 4), random.Random(name).randbytes(48)).resize((24, 24))
    image.save(content, "PNG" if name.endswith(".png") else "JPEG")
    return content.getvalue()


def pack(path, files):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in files.items():
                archive.writestr(name, content)
        return path
    with tarfile.open(path, "w:gz", compresslevel=1) as archive:
        for name, content in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def _pictures(names):
    return {name: picture(name) for name in names}


def _under(top, files):
    return {f"{top}/{name}": content for name, content in files.items()}


def domain_files(kind):
    """domain/class/image, as in DomainBed's folder."""
    return _pictures(
        f"{domain}/{name}/{number:03}.{'png' if (kind, domain) == ('pacs', 'sketch') else 'jpg'}"
        for domain in DOMAINS[kind]
        for name in CLASSES[kind]
        for number in range(PER_CLASS)
    )


def terra_files():
    """Both archives' contents. Besides two images per camera and class, there are those that the filter must mind."""
    sightings = [
        (f"{domain}-{name}-{number}", int(domain.partition("_")[2]), [name] * (number + 1))  # one for each box
        for domain in DOMAINS["terra-incognita"]
        for name in CLASSES["terra-incognita"]
        for number in range(PER_CLASS)
    ]
    sightings += [
        ("two-species", 43, ["cat", "raccoon"]),
        ("other-camera", 7, ["cat"]),
        ("other-species", 38, ["deer"]),
    ]
    ids = {name: 3 * index + 1 for index, name in enumerate([*CLASSES["terra-incognita"], "deer"])}
    annotations = {}
    for index, part in enumerate(["train", "cis_val", "cis_test", "trans_val", "trans_test"]):
        chosen = sightings[index::5]
        content = {
            "images": [
                {"id": key, "file_name": f"{key}.jpg", "location": str(camera) if index % 2 else camera}
                for key, camera, _ in chosen
            ],
            "annotations": [{"image_id": key, "category_id": ids[name]} for key, _, names in chosen for name in names],
            "categories": [{"id": number, "name": name} for name, number in ids.items()],
        }
        annotations[f"eccv_18_annotation_files/{part}_annotations.json"] = json.dumps(content).encode()
    return annotations, _pictures(f"eccv_18_all_images_sm/{key}.jpg" for key, _, _ in sightings)


def domain_net_files():
    """The images, with one duplicate in each domain, and the lists, which leave those out."""
    images, lists = domain_files("domain-net"), {}
    for domain in DOMAINS["domain-net"]:
        names = [name for name in images if name.startswith(f"{domain}/")]
        for part, chosen in (("train", names[1::2]), ("test", names[::2])):
            lines = [f"{name} {CLASSES['domain-net'][::-1].index(name.split('/')[1])}\n" for name in chosen]
            lists[f"{domain}_{part}.txt"] = "".join(lines).encode()
        images[f"{domain}/cello/duplicate.jpg"] = images[names[0]]
    return images, lists


def table(header, rows):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([header.split(","), *rows])
    return text.getvalue().encode()


def _iwildcam():
    cameras = [(2, "train"), (10, "train"), (5, "train"), (2, "id_val"), (10, "id_test"), (31, "val"), (7, "test")]
    rows = [
        (
            split,
            camera,
            number // 3,
            "2013-06-05 05:44:19.000",
            (0, 3, 181)[number % 3],
            f"{split}-{camera}-{number}.jpg",
        )
        for number in range(10)
        for camera, split in cameras
    ]
    species = [(0, 0, "empty"), (3, 4, "dasyprocta punctata"), (181, 570, "sylvilagus sp"), (99999, 9, "unseen")]
    return {
        "metadata.csv": table("split,location_remapped,sequence_remapped,datetime,y,filename", rows),
        "categories.csv": table("y,category_id,name", species),
        **_pictures(f"train/{row[-1]}" for row in rows),
    }


def _camelyon17():
    rows, names = [], []
    for index, (center, number) in enumerate(itertools.product(range(5), range(12))):
        patient, node, x, y = f"{20 * center + 4:03}", number // 6, 96 * number, 3328
        rows.append((index, patient, node, x, y, number % 2, 10 * center + node, center, int(number >= 10)))
        names.append(f"patches/patient_{patient}_node_{node}/patch_patient_{patient}_node_{node}_x_{x}_y_{y}.png")
    return {"metadata.csv": table(",patient,node,x_coord,y_coord,tumor,slide,center,split", rows), **_pictures(names)}


def _rxrx1():
    training = [f"{cell}-{number:02}" for cell in ("HEPG2", "HUVEC", "RPE") for number in (1, 2, 3)]
    experiments = {"HEPG2-08": "test", **dict.fromkeys(training, "train"), "U2OS-04": "val"}
    rows = [
        (experiment.partition("-")[0], split, experiment, 1 + well % 2, f"B{well + 2:02}", site, sirna)
        for experiment, split in experiments.items()
        for well, sirna in enumerate((1138, 0, 513, 7, 22))
        for site in (1, 2)
    ]
    names = [f"images/{experiment}/Plate{plate}/{well}_s{site}.png" for _, _, experiment, plate, well, site, _ in rows]
    return {"metadata.csv": table("cell_type,dataset,experiment,plate,well,site,sirna_id", rows), **_pictures(names)}


def _fmow():
    marks = ["seq", *["train"] * 8, "val", "test"]
    years = {
        **dict.fromkeys(range(2005, 2013), marks),
        2014: ["train", "test", *["val"] * 10],
        2016: ["train", "val", *["test"] * 10],
    }
    categories = itertools.cycle(["zoo", "airport", "multi-unit_residential"])
    countries = itertools.cycle(["USA", "KEN", "JPN", "KO-", "ATA"])
    seconds = itertools.cycle(["07", "07.250"])  # the real file mixes both
    rows = [
        (mark, next(categories), f"{year}-03-04T05:06:{next(seconds)}Z", next(countries))
        for year, marked in years.items()
        for mark in marked
    ]
    regions = [
        ("United States", "USA", "Americas"),
        ("Kenya", "KEN", "Africa"),
        ("Japan", "JPN", "Asia"),
        ("Antarctica", "ATA", ""),
    ]
    return {
        "rgb_metadata.csv": table("split,category,timestamp,country_code", rows),
        "country_code_mapping.csv": table("name,alpha-3,region", regions),
        **_pictures(f"images/rgb_img_{number}.png" for number in range(len(rows))),
    }


def wilds_files(kind):
    """The contents of WILDS's folder."""
    files = {"iwildcam": _iwildcam, "camelyon17": _camelyon17, "rxrx1": _rxrx1, "fmow": _fmow}[kind]()
    return {f"RELEASE_{WILDS_FOLDERS[kind].rpartition('_')[2]}.txt": b"", **files}


def miniature(kind, folder):
    if kind in WILDS_FOLDERS:
        return pack(folder / "archive.tar.gz", _under(".", wilds_files(kind)))
    if kind == "terra-incognita":
        annotations, images = terra_files()
        pack(folder / "eccv_18_annotations.tar.gz", annotations)
        pack(folder / "eccv_18_all_images_sm.tar.gz", images)
        return folder
    if kind == "domain-net":
        images, lists = domain_net_files()
        for domain in DOMAINS[kind]:
            place = folder / "groundtruth" if domain in ("clipart", "painting") else folder
            pack(place / f"{domain}.zip", {name: images[name] for name in images if name.startswith(f"{domain}/")})
        return write(folder, _under("domainnet/txt", lists))
    name, top = {
        "pacs": ("PACS.zip", "kfold"),
        "vlcs": ("VLCS.tar.gz", "VLCS"),
        "office-home": ("OfficeHomeDataset_10072016.zip", "OfficeHomeDataset_10072016"),
    }[kind]
    extras = {"ImageInfo.csv": b"name\n"} if kind == "office-home" else {}
    return pack(folder / name, _under(top, {**domain_files(kind), **extras}))


def address(server, kind, folder):
    made = miniature(kind, folder)
    return server.add_folder(made) if made.is_dir() else server.add(made.name, made)
