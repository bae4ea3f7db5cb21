"""Data as benchmarks, Kaggle and Hugging Face publish it."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet
import pytest

from tests.support.own_data import (
    CLASSES,
    DOMAINS,
    PATHS,
    SAVED_FORMS,
    encoded,
    load,
    make_images,
    noise,
    prepare,
    prepared,
    refusal,
    write,
)

plain = SAVED_FORMS["plain"]
ANIMALS = ["hen", "goat", "hen", "goat", "duck"]


def labels(dataset):
    samples = dataset.samples
    return {path: dataset.classes[label] for path, label in zip(samples.path, samples.label, strict=True)}


def listed(paths, line="{} {}\n"):
    return "".join(line.format(path, 1 + CLASSES.index(path.split("/")[1])) for path in paths)


@pytest.mark.parametrize("line", ["{} {}\n", "{}\t{}\r\n", "{},{}\n", '"{}"  {} \n\n', "{}\n"])
@pytest.mark.parametrize("place", ["images/all_train.txt", "list.txt", "splits/list.txt"])
def test_a_list_takes_its_class_and_domain_names_from_its_paths(line, place):
    folders = prepared(make_images(), name="folders")
    assert prepared(write(place, listed(PATHS, line))).fingerprint == folders.fingerprint


def test_a_list_keeps_labels_that_the_folders_do_not_explain():
    make_images(paths=["a 1.png", "b.png", "c.png"])
    dataset = prepared(write("images/list.txt", "a 1.png 0\nb.png sea duck\nc.png 0\n"))
    assert labels(dataset) == {"a 1.png": "0", "c.png": "0", "b.png": "sea duck"}


def test_a_list_may_have_a_header_but_a_third_field_needs_its_role():
    make_images(paths=["a.png", "b.png"])
    assert prepared(write("images/list.txt", "path label\na.png 0\nb.png 1\n")).classes == ["0", "1"]
    assert "--columns" in refusal(write("images/list.txt", "a.png 0 north\nb.png 1 south\n"))
    assert prepared("images/list.txt", "--columns", "path=1,label=2,domain=3").domains == ["north", "south"]


def test_a_column_of_splits_is_known_by_its_cells_where_the_paths_are():
    make_images(paths=["a.png", "b.png"])
    path = write("images/birds.csv", "class id,filepaths,labels,data set\n0,a.png,x,train\n1,b.png,y,test\n")
    assert prepared(path).samples.split == ["train", "test"]


def test_lists_named_by_domain_and_split_as_domainnet_has_them():
    make_images()
    for domain in DOMAINS:
        for split, number in (("train", "1"), ("test", "2")):
            paths = [path for path in PATHS if path.startswith(domain) and number in path]
            write(f"images/{domain}_{split}.txt", listed(paths))
    assert "--table" in prepare("images").err
    assert load().protocol == "random"
    dataset = prepared("images", "--table", "images")
    assert (dataset.domains, dataset.classes) == (list(DOMAINS), list(CLASSES))
    splits = dict(zip(dataset.samples.path, dataset.samples.split, strict=True))
    assert splits == {path: "train" if "1" in path else "test" for path in PATHS}
    dataset = prepared("images", "--table", "images/art_train.txt", "--table", "images/photo_test.txt")
    assert (
        list(zip(dataset.samples.domain, dataset.samples.split, strict=True)) == [(0, "train")] * 3 + [(1, "test")] * 3
    )
    assert "only the last counts" in prepare("images/art_train.txt", "--from", "images/art_test.txt").err


def test_a_test_list_that_repeats_its_domain_as_in_pacs():
    make_images("pacs/kfold")
    for domain in DOMAINS:
        for split, mark in (("train", "1"), ("crossval", "2"), ("test", ".")):
            paths = [path for path in PATHS if path.startswith(domain) and mark in path]
            write(f"pacs/splits/{domain}_{split}_kfold.txt", listed(paths))
    dataset = prepared("pacs/splits")
    assert (dataset.domains, dataset.samples.split) == (list(DOMAINS), ["train", "validation"] * 6)
    write("pacs/splits/art_test_kfold.txt", listed(PATHS[:1]))
    assert "the splits 'test' and 'train'" in refusal("pacs/splits")


def test_file_names_give_the_domains_where_paths_do_not():
    make_images(paths=[f"{number}.png" for number in range(4)])
    write("images/real_world_list.txt", "0.png 0\n1.png 1\n")
    write("images/clip-art_list.txt", "2.png 0\n3.png 1\n")
    dataset = prepared("images")
    assert (dataset.domains, dataset.samples.domain) == (["clip-art", "real_world"], [0, 0, 1, 1])


KAGGLE = {
    "bare names": lambda: [("image_id", "label"), *((f"{n:03}.png", a) for n, a in enumerate(ANIMALS))],
    "ids": lambda: [("id", "breed"), *((f"{n:03}", a) for n, a in enumerate(ANIMALS))],
    "ids without their zeros": lambda: [("id_code", "diagnosis"), *((str(n), a) for n, a in enumerate(ANIMALS))],
    "any second column": lambda: [("Image", "Id"), *((f"{n:03}.png", a) for n, a in enumerate(ANIMALS))],
    "one-hot": lambda: [
        ("image", "age", "duck", "goat", "hen", "UNK"),
        *(
            (f"{n:03}", str(n), *(str(float(a == b)) for b in ("duck", "goat", "hen", "")))
            for n, a in enumerate(ANIMALS)
        ),
    ],
}


@pytest.mark.parametrize("form", KAGGLE)
@pytest.mark.parametrize("source", ["k", "k/train.csv"])
def test_a_kaggle_competition(form, source):
    make_images("k", [f"{split}_images/{n:03}.png" for split in ("train", "test") for n in range(5)])
    write("k/train.csv", plain(KAGGLE[form]()))
    write("k/sample_submission.csv", plain(KAGGLE[form]()))
    write("k/test.csv", plain([row[:1] for row in KAGGLE[form]()]))
    assert "5 unlabelled images" in prepare(source).err
    assert labels(load()) == {f"train_images/{n:03}.png": animal for n, animal in enumerate(ANIMALS)}


def test_an_image_with_two_marks_or_a_name_with_two_images_is_refused():
    make_images("k", [f"{folder}/{n}.png" for folder in ("scans", "masks") for n in range(3)])
    path = write("t.csv", "id,cat,dog\n0,1,0\n1,0,1\n2,1,0\n")
    assert "could be any of k/masks/0.png, k/scans/0.png" in refusal(path)
    assert labels(prepared("k/scans", "--table", path)) == {
        "k/scans/0.png": "cat",
        "k/scans/2.png": "cat",
        "k/scans/1.png": "dog",
    }
    write(path, "id,cat,dog\n0,1,0\n1,0,1\n2,1,1\n")
    assert "line 4, marks cat, dog" in refusal("k/scans", "--table", path)


def test_a_training_image_is_never_replaced_by_the_test_image_of_its_name():
    make_images("k", ["train/0.png", "train/1.png", "test/2.png"])
    assert "2.png" in refusal(write("k/train.csv", "image,label\n0.png,a\n1.png,b\n2.png,a\n"))


@pytest.mark.parametrize(
    "folders", [("HAM_images_part_1", "HAM_images_part_2"), ("images_001/images", "images_002/images")]
)
def test_folders_that_only_divide_the_images_are_no_classes(folders):
    make_images("k", [f"{folders[n % 2]}/im{n}.png" for n in range(5)])
    write(
        "k/HAM_metadata.csv", plain([("image_id", "dx", "age"), *((f"im{n}", a, "9") for n, a in enumerate(ANIMALS))])
    )
    assert prepared("k").classes == ["duck", "goat", "hen"]


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl"])
def test_hugging_face_metadata_in_each_split(name):
    for split in ("train", "test"):
        make_images("hub", [f"{split}/{n}.png" for n in range(5)])
        records = [{"file_name": f"{n}.png", "label": a, "text": f"A {a}, {split}."} for n, a in enumerate(ANIMALS)]
        rows = [records[0], *(record.values() for record in records)]
        write(f"hub/{split}/{name}", plain(rows) if name.endswith("csv") else "\n".join(map(json.dumps, records)))
    dataset = prepared(shutil.make_archive("hub", "zip", "hub"))
    assert labels(dataset) == {f"{split}/{n}.png": a for split in ("train", "test") for n, a in enumerate(ANIMALS)}
    for index, path in enumerate(dataset.samples.path):
        assert dataset.captions_of(index) == [f"A {labels(dataset)[path]}, {dataset.samples.split[index]}."]
        assert path.startswith(dataset.samples.split[index])


def test_hugging_face_captions_beside_class_folders():
    for split in ("train", "test"):
        make_images("hub", [f"{split}/{label}/1.png" for label in "ab"])
        write(f"hub/{split}/metadata.csv", f"file_name,text\na/1.png,{split} a\nb/1.png,{split} b\n")
    assert prepared("hub").captions == [["test a"], ["train a"], ["test b"], ["train b"]]


def test_parquet_shards_with_the_images_inside():
    features = {"info": {"features": {"label": {"names": ["hen", "goat"], "_type": "ClassLabel"}}}}
    shards = {"train-00000-of-00002": [0, 1], "train-00001-of-00002": [0], "test-00000-of-00001": [1, -1]}
    Path("hub/data").mkdir(parents=True)
    for shard, numbers in shards.items():
        rows = [{"image": {"bytes": encoded(noise(f"{shard}{n}")), "path": None}, "label": n} for n in numbers]
        table = pyarrow.Table.from_pylist(rows).replace_schema_metadata({"huggingface": json.dumps(features)})
        pyarrow.parquet.write_table(table, f"hub/data/{shard}.parquet")
    dataset = prepared("hub")
    assert (dataset.classes, dataset.samples.label) == (["goat", "hen"], [0, 0, 1, 1])
    assert dataset.samples.split == ["test", "train", "train", "train"]
    assert dataset.image_path(0).read_bytes() == encoded(noise("test-00000-of-000011"))
    assert prepared("hub").fingerprint == dataset.fingerprint


def test_tables_that_may_be_alternatives_are_not_mixed():
    make_images(paths=["1.png", "2.png"])
    for name in ("old", "new"):
        write(f"images/{name}.csv", f"path,label\n1.png,{name}\n2.png,b\n")
    assert "Choose with --table" in refusal("images")
    assert prepared("images", "--table", "images/new.csv").classes == ["b", "new"]


@pytest.mark.parametrize(
    ("splits", "column", "cells", "classes"),
    [
        (["train", "test"], "label", "1212", ["1", "2"]),
        (["train", "test"], "label", "1122", ["day", "night"]),
        (["train", "test"], "width", "1212", ["day", "night"]),
        (["."], "label", "1212", ["day", "night"]),
    ],
)
def test_metadata_in_each_split_overrules_folders_that_its_labels_cut_across(splits, column, cells, classes):
    paths = ["day/1.png", "day/2.png", "night/1.png", "night/2.png"]
    for split in splits:
        write(
            make_images(f"hub/{split}", paths) / "metadata.csv",
            plain([("path", column), *zip(paths, cells, strict=True)]),
        )
    dataset = prepared("hub")
    assert (dataset.classes, dataset.captions) == (classes, [])
