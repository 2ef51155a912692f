"""Reading custom datasets. No test here loads CLIP."""

import json
import subprocess
import sys
import unicodedata

import pytest
from PIL import Image

from aptune import configs
from aptune.cli import main
from aptune.datasets import custom
from aptune.datasets.directories import iter_image_files
from aptune.datasets.sampling import sample_shots, subsample_classes
from aptune.errors import AptuneError
from tests.support.sample_images import PHOTO, encode_image


@pytest.fixture
def write_images(tmp_path):
    """Return a function that writes a distinct image to each name."""
    angles = iter(range(360))

    def write(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            PHOTO.rotate(next(angles)).save(tmp_path / name)
        return tmp_path

    return write


def count_splits(dataset):
    return [len(dataset.train_x), len(dataset.val), len(dataset.test)]


def test_class_directories_may_be_uneven_linked_or_empty(write_images):
    root = (
        write_images("d/猫/1.JPG", "d/猫/deep/2.png", "elsewhere/1.webp", "d/__MACOSX/猫/1.jpg")
        / "d"
    )
    (root / "dog").symlink_to(root.parent / "elsewhere")
    (root / "yak").mkdir()
    for name in (".DS_Store", "猫/._1.JPG", "猫/Thumbs.db", "猫/3.cr2"):
        (root / name).write_text("not an image")
    dataset = custom.load_dataset(root)
    assert dataset.classnames == ["dog", "yak", "猫"]
    assert [item.label for item in dataset.train_x] == [0, 2, 2]
    assert [note.split(": ")[1] for note in dataset.notes] == ["猫/3.cr2", "yak"]
    base = subsample_classes(sample_shots(dataset, 1, 0), "base")
    assert (base.classnames, base.unseen_labels) == (["dog", "yak"], [1])


def test_splits_are_distinguished_from_a_class_named_train(write_images):
    names = ("a/Train/cat/1.png", "a/Train/dog/1.png", "a/valid/cat/1.png", "a/test/owl/1.png")
    root = write_images(
        *names, "b/train/1.png", "b/car/1.png", "c/train/cat/1.png", "c/extra/1.png"
    )
    dataset = custom.load_dataset(root / "a")
    assert (dataset.classnames, count_splits(dataset)) == (["cat", "dog", "owl"], [2, 1, 1])
    assert custom.load_dataset(root / "b").classnames == ["car", "train"]
    with pytest.raises(AptuneError, match="a class or the training split"):
        custom.load_dataset(root / "c")


def test_splits_read_as_classes_get_a_note(write_images):
    (note,) = custom.load_dataset(
        write_images("training_set/cat/1.png", "test_set/cat/1.png")
    ).notes
    assert note.startswith("The classes are test_set, training_set, but")


def test_broken_class_link_is_an_error(write_images):
    root = write_images("cat/1.png", "dog/1.png")
    (root / "owl").symlink_to(root / "unmounted")
    with pytest.raises(AptuneError, match=r"broken links: .*owl"):
        custom.load_dataset(root)


def test_missing_splits_are_held_out_except_from_small_classes(write_images):
    dataset = custom.load_dataset(
        write_images(*(f"cat/{n}.png" for n in range(10)), "dog/1.png", "dog/2.png")
    )
    assert count_splits(custom.complete_splits(dataset, may_hold_out=False)) == [12, 0, 0]
    split = custom.complete_splits(dataset, may_hold_out=True)
    assert count_splits(split) == [8, 2, 2]
    assert {item.classname for item in (*split.val, *split.test)} == {"cat"}


def test_spreadsheet_csv_is_read(write_images):
    root = write_images("p/é 1.png", "p/2.png", "p/3.png")
    rows = ["My birds;;", "File Name;Class;Split", "p/é 1.png;007;Train", r"p\2.png;NA;", ";;"]
    text = unicodedata.normalize("NFD", "\r\n".join([*rows, "p/3.png;NA;test", ";émeu;"]))
    (root / "list.csv").write_bytes(text.encode("utf-8-sig"))
    dataset = custom.load_dataset(root / "list.csv")
    assert (dataset.classnames, count_splits(dataset)) == (["007", "NA", "émeu"], [2, 0, 1])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1.png,cat\n2.png,dog", "needs a header row"),
        ("path,label\n1.png,cat\n2.png,", "line 3 has no label"),
        ("path,label,split\n1.png,cat,tarin", "'tarin' is not train, val or test"),
        ("path,label\n1.png,cat\n2.png,Cat", "read the same to CLIP"),
        ("path,label\n1.png,cat\n2.png,cat", "two or more classes"),
    ],
)
def test_invalid_csv_is_rejected_with_its_cause(write_images, run_failing_command, text, cause):
    path = write_images("1.png", "2.png") / "list.csv"
    path.write_text(text)
    assert cause in run_failing_command("fit", path, "--check")


def test_split_file_finds_its_images_and_a_benchmark_keeps_coop_decoding(root):
    path = root / "caltech-101" / "split_zhou_Caltech101.json"
    custom_path = path.with_name("mine.json")
    custom_path.write_text(json.dumps({**json.loads(path.read_text()), "val": []}))
    assert (custom.derive_name(path), custom.derive_name(custom_path)) == ("Caltech101", "mine")
    assert (
        count_splits(custom.load_dataset(path)),
        count_splits(custom.load_dataset(custom_path)),
    ) == (
        [16, 8, 16],
        [16, 0, 16],
    )
    assert [custom.load_dataset(file).test[0].is_custom for file in (path, custom_path)] == [
        False,
        True,
    ]


def test_dataset_name_takes_precedence_over_a_directory(write_images, monkeypatch):
    monkeypatch.chdir(write_images("digits/a/1.png"))
    assert configs.is_config(configs.find_dataset_source("digits"))
    assert custom.derive_name(configs.find_dataset_source("./digits")) == "digits-own"


def test_all_unreadable_files_are_listed_and_nothing_is_written(write_images, capsys):
    root = write_images("d/cat/1.png", "d/dog/1.png")
    (root / "d/cat/truncated.jpg").write_bytes(
        encode_image(PHOTO.resize((600, 400)), "JPEG")[:-3000]
    )
    (root / "d/dog/empty.png").touch()
    (root / "d/dog/link.png").symlink_to(root / "gone")
    assert main(["fit", str(root / "d"), "-o", str(root / "run")]) == 1
    message = capsys.readouterr().err
    assert all(word in message for word in ("3 image(s)", "truncated.jpg", "empty.png", "link.png"))
    assert not (root / "run").exists()


def test_duplicates_are_reported_and_dropped_from_test(write_images):
    root = write_images("train/cat/1.png", "train/cat/2.png", "train/dog/1.png", "test/cat/1.png")
    Image.open(root / "train/cat/1.png").save(root / "test/cat/copy.bmp")
    Image.open(root / "train/cat/2.png").save(root / "train/dog/copy.png")
    dataset = custom.load_dataset(root)
    assert count_splits(dataset) == [4, 0, 1]
    label_note, leak_note = dataset.notes
    assert "under the labels 'cat' and 'dog'" in label_note
    assert "in train and test" in leak_note
    assert "copy.bmp" in leak_note


def test_run_directory_is_not_a_class(write_images):
    root = write_images("cat/1.png", "dog/1.png", "run/samples/0.jpg")
    for name in ("run.json", "config.yaml"):
        (root / "run" / name).touch()
    assert custom.load_dataset(root).classnames == ["cat", "dog"]
    assert len(list(iter_image_files(root))) == 2
    with pytest.raises(AptuneError, match="would be read as a class"):
        custom.check_output_location(root, root / "output" / "seed1")


def test_explanations_are_neither_a_class_nor_images(write_images):
    root = write_images(
        "cat/1.png", "cat/1.explained.png", "dog/1.png", "explanations/1.explained.png"
    )
    dataset = custom.load_dataset(root)
    assert (dataset.classnames, count_splits(dataset)) == (["cat", "dog"], [2, 0, 0])
    assert len(list(iter_image_files(root))) == 2


def test_large_directory_is_listed_in_chunks(write_images):
    root = write_images(*(f"{n}.png" for n in range(7)), "sub/1.png")
    assert sorted(iter_image_files(root, chunk_size=2)) == list(iter_image_files(root))


def test_interrupted_overwrite_does_not_promise_to_resume(monkeypatch, capsys):
    def interrupt(argv):
        raise KeyboardInterrupt

    monkeypatch.setattr("aptune.cli.fit.main", interrupt)
    for flags in ([], ["--overwrite"]):
        assert main(["fit", *flags]) == 130
        assert ("resumes" in capsys.readouterr().err) == (not flags)


@pytest.mark.slow
def test_check_and_help_do_not_import_torch(write_images):
    code = "import sys, aptune, aptune.cli.predict; from aptune.cli import main; "
    code += "main(['fit', sys.argv[1], '--check']); print('torch' in sys.modules)"
    argv = [sys.executable, "-c", code, write_images("cat/1.png", "dog/1.png")]
    output = subprocess.check_output(argv, text=True).split()
    assert output[-5:] == ["cat", "1", "dog", "1", "False"]
