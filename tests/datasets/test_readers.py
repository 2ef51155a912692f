import json
import shutil
from collections import Counter

import pytest
import yaml

from aptune import configs
from aptune.datasets.catalog import SPECS, load_dataset
from aptune.errors import AptuneError

WORDNET = "n01 tench\nn02 great white shark\nn03 hen\n"


def touch_files(directory, names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def get_sizes(dataset):
    return dataset.num_classes, len(dataset.train_x), len(dataset.val), len(dataset.test)


@pytest.fixture
def aircraft(tmp_path):
    directory = tmp_path / "fgvc_aircraft"
    touch_files(directory / "images", [f"00{n}.jpg" for n in range(4)])
    (directory / "variants.txt").write_text("Cessna 172\nA300\n")
    for split, text in (
        ("train", "000 A300\n001 Cessna 172\n"),
        ("val", "002 A300\n"),
        ("test", "003 Cessna 172\n"),
    ):
        (directory / f"images_variant_{split}.txt").write_text(text)
    return directory


def test_there_are_17_datasets_and_each_has_its_config_file():
    files = (configs.DIRECTORY / "datasets").glob("*.yaml")
    found = {path.stem: yaml.safe_load(path.read_text())["DATASET"]["NAME"] for path in files}
    assert found == {spec.config: spec.name for spec in SPECS.values()}
    assert len(found) == 17


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "directory", "images", "expected"),
    [
        ("DescribableTextures", "dtd", "images", (47, 2820, 1128, 1692)),
        ("EuroSAT", "eurosat", "2750", (10, 13500, 5400, 8100)),
        ("OxfordFlowers", "oxford_flowers", "jpg", (102, 4093, 1633, 2463)),
        ("OxfordPets", "oxford_pets", "images", (37, 2944, 736, 3669)),
        ("StanfordCars", "stanford_cars", "", (196, 6509, 1635, 8041)),
        ("UCF101", "ucf101", "UCF-101-midframes", (101, 7639, 1898, 3783)),
    ],
)
def test_real_split_files_give_coops_counts(real_data, tmp_path, name, directory, images, expected):
    file = real_data / "splits" / f"split_zhou_{name}.json"
    listed = [row[0] for rows in json.loads(file.read_text()).values() for row in rows]
    touch_files(tmp_path / directory / images, listed)
    shutil.copy(file, tmp_path / directory)
    assert get_sizes(load_dataset(name, tmp_path)) == expected


@pytest.mark.parametrize(
    ("name", "directory", "images"),
    [("Food101", "food-101", "images"), ("SUN397", "sun397", "SUN397")],
)
def test_food_and_sun_use_coops_layout(tmp_path, name, directory, images):
    touch_files(tmp_path / directory / images, ["a/1.jpg"])
    split = {key: [["a/1.jpg", 0, "a"]] for key in ("train", "val", "test")}
    (tmp_path / directory / f"split_zhou_{name}.json").write_text(json.dumps(split))
    assert load_dataset(name.lower(), tmp_path).test[0].impath == str(
        tmp_path / directory / images / "a/1.jpg"
    )


@pytest.mark.slow
def test_aircraft_on_its_real_lists(real_data, tmp_path):
    directory = tmp_path / "fgvc_aircraft"
    directory.mkdir()
    for path in (real_data / "splits" / "fgvc_aircraft").iterdir():
        shutil.copy(path, directory)
    lines = [x for path in directory.glob("images_*") for x in path.read_text().splitlines()]
    touch_files(directory / "images", [f"{line.split()[0]}.jpg" for line in lines])
    dataset = load_dataset("fgvc_aircraft", tmp_path)
    assert get_sizes(dataset) == (100, 3334, 3333, 3333)
    assert dataset.classnames == (directory / "variants.txt").read_text().splitlines()


@pytest.mark.slow
def test_cub_keeps_its_official_test_set_and_takes_val_from_train(real_data, tmp_path):
    directory = tmp_path / "CUB_200_2011"
    directory.mkdir()
    for path in (real_data / "splits" / "cub200").iterdir():
        shutil.copy(path, directory)
    touch_files(directory / "images", (directory / "images.txt").read_text().split()[1::2])
    dataset = load_dataset("cub200", tmp_path)
    assert get_sizes(dataset) == (200, 4794, 1200, 5794)
    assert dataset.classnames[0] == "Black footed Albatross"
    assert not set(dataset.val) & set(dataset.train_x)
    assert load_dataset("cub200", tmp_path, seed=9).val == dataset.val


def test_imagenet_has_no_val_and_sorts_its_files(tmp_path):
    names = ["train/n03/b.JPEG", "train/n03/a.JPEG", "train/n01/c.JPEG", "train/n01/.DS_Store"]
    touch_files(tmp_path / "imagenet/images", [*names, "val/n01/d.JPEG", "val/n03/e.JPEG"])
    (tmp_path / "imagenet/classnames.txt").write_text(WORDNET)
    dataset = load_dataset("imagenet", tmp_path)
    assert [(item.impath[-6], item.label) for item in dataset.train_x] == [
        ("c", 0),
        ("a", 1),
        ("b", 1),
    ]
    assert (dataset.classnames, dataset.val, len(dataset.test)) == (["tench", "hen"], [], 2)


@pytest.mark.parametrize(
    ("name", "images"),
    [
        ("imagenet_a", "imagenet-adversarial/imagenet-a"),
        ("imagenet_r", "imagenet-rendition/imagenet-r"),
        ("imagenet_sketch", "imagenet-sketch/images"),
    ],
)
def test_variants_number_their_own_directories_and_ignore_shots(tmp_path, name, images):
    touch_files(tmp_path / images, ["n02/a.jpg", "n02/b.jpg", "n03/c.jpg", "README.txt"])
    (tmp_path / images).with_name("classnames.txt").write_text(WORDNET)
    dataset = load_dataset(name, tmp_path, shots=1, classes="new")
    assert dataset.classnames == ["great white shark", "hen"]
    assert [item.label for item in dataset.test] == [0, 0, 1]


def test_v2_directories_are_named_by_line_index(real_data, tmp_path):
    images = tmp_path / "imagenetv2/imagenetv2-matched-frequency-format-val"
    touch_files(images, [f"{n}/a.jpeg" for n in range(1000)])
    shutil.copy(real_data / "splits/imagenet-classnames.txt", images.with_name("classnames.txt"))
    test = load_dataset("imagenetv2", tmp_path).test
    assert test[2][:3] == (str(images / "2/a.jpeg"), 2, "great white shark")
    assert len(test) == 1000


def test_digits_has_disjoint_splits_with_at_least_16_shots(digits):
    splits = digits.train_x, digits.val, digits.test
    assert len({item.impath for split in splits for item in split}) == sum(map(len, splits)) == 1797
    assert min(Counter(item.label for item in digits.train_x).values()) >= 16
    assert not SPECS["Digits"].flips


@pytest.mark.parametrize(
    "reformat",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\n" + text.replace("\n", " \n\n"),
        lambda text: text.replace(" ", "\t"),
    ],
)
def test_lists_ignore_bom_line_endings_and_whitespace(aircraft, reformat):
    expected = load_dataset("fgvc_aircraft", aircraft.parent)
    for path in aircraft.glob("*.txt"):
        path.write_bytes(reformat(path.read_text()).encode())
    assert load_dataset("fgvc_aircraft", aircraft.parent) == expected


@pytest.mark.parametrize(
    ("file", "message"),
    [("variants.txt", "no training image: My list"), ("images_variant_val.txt", "line 1")],
)
def test_title_row_is_rejected(aircraft, file, message):
    (aircraft / file).write_text("My list\n" + (aircraft / file).read_text())
    with pytest.raises(AptuneError, match=message):
        load_dataset("fgvc_aircraft", aircraft.parent)


def test_missing_split_file_gives_its_source_and_is_not_generated(root):
    file = root / "caltech-101/split_zhou_Caltech101.json"
    file.unlink()
    with pytest.raises(AptuneError, match=r"get it from https://drive\.google\.com"):
        load_dataset("caltech101", root)
    assert not file.exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda split: split.pop("val"), "no list named 'val'"),
        (lambda split: split["train"][0].pop(), "is not .path, label, class name"),
        (lambda split: split["train"][0].__setitem__(2, "nil"), "both 'nil' and 'zero'"),
        (lambda split: split["test"][0].__setitem__(1, 7), "no training image with label 7"),
        (lambda split: split.update(train=split["train"][4:]), "no training image with label 0"),
    ],
)
def test_invalid_split_file_is_rejected(root, edit_split, change, message):
    edit_split(change)
    with pytest.raises(AptuneError, match=message):
        load_dataset("caltech101", root)
