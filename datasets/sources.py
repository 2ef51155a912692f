"""The table of benchmark datasets. docs/datasets.md says where the checksums come from."""

from aptune.datasets.imagenet import DEVKIT_DIRECTORY, group_val_images
from aptune.datasets.readers import (
    read_aircraft,
    read_cub,
    read_digits,
    read_imagenet,
    read_imagenet_v2,
    read_imagenet_variant,
    read_split_json,
)
from aptune.datasets.spec import Resource, Spec

_VGG = "https://www.robots.ox.ac.uk/~vgg/data"
_CALTECH = "https://data.caltech.edu/records"
_HUB = "https://huggingface.co/datasets"
_BERKELEY = "https://people.eecs.berkeley.edu/~hendrycks"
_IMAGENET = "https://image-net.org/challenges/LSVRC/2012/2012-downloads.php after registering"


def _make_archive(url: str, checksum: str, *provides: str, subdirectory: str = "") -> Resource:
    return Resource(url.rpartition("/")[2], (url,), checksum, provides, subdirectory=subdirectory)


def _make_drive_file(
    name: str, file_id: str, checksum: str = "", subdirectory: str = "", destination: str = ""
) -> Resource:
    urls = (f"https://drive.google.com/uc?id={file_id}",)
    page = f"https://drive.google.com/file/d/{file_id}/view"
    return Resource(name, urls, checksum, (destination or name,), page, subdirectory, destination)


def _make_split(dataset: str, file_id: str, digest: str = "") -> Resource:
    checksum = f"json:{digest}" if digest else ""
    return _make_drive_file(f"split_zhou_{dataset}.json", file_id, checksum)


def _make_cars_archive(name: str) -> Resource:
    page = (
        "a copy, since Stanford no longer serves it (any tar or zip under that name that has "
        f"{name}/00001.jpg and the other images at its root)"
    )
    return Resource(f"{name}.tgz", (), "", (name,), page, subdirectory=name, destination=name)


_CLASSNAMES = _make_drive_file("classnames.txt", "1-61f_ol79pViBFDG_IDlUQSwoLcn2XXF")

# fmt: off
SPECS = {spec.name: spec for spec in (
    Spec("Caltech101", "caltech101", "caltech-101", "101_ObjectCategories", read_split_json, (
        Resource("caltech-101.zip", (f"{_CALTECH}/mzrjq-6wc02/files/caltech-101.zip",),
                 "md5:3138e1922a9193bfa496528edbbc45d0", ("101_ObjectCategories",),
                 subdirectory="caltech-101/101_ObjectCategories",
                 destination="101_ObjectCategories",
                 nested_glob="caltech-101/101_ObjectCategories.tar.gz"),
        _make_split("Caltech101", "1hyarUivQE36mY6jSomru6Fjd-JzwcCzN",
                    "44e1731ee08b841c59f6ffaf7fa08c22d2c87ad81680ca0603598543b827496c"),
    )),
    Spec("OxfordPets", "oxford_pets", "oxford_pets", "images", read_split_json, (
        _make_archive(f"{_VGG}/pets/data/images.tar.gz",
                      "md5:5c4f3ee8e5d25df40f4fd59a7f44e54c", "images"),
        _make_split("OxfordPets", "1501r8Ber4nNKvmlFVQZ8SeUHTcdTTEqs",
                    "0e4529eafd352e181e82c0278599977eb50c07ea4b1054e73c86453fd86c24b9"),
    ), template="a photo of a {}, a type of pet."),
    Spec("StanfordCars", "stanford_cars", "stanford_cars", "", read_split_json, (
        _make_cars_archive("cars_train"),
        _make_cars_archive("cars_test"),
        _make_split("StanfordCars", "1ObCFbaAgVu0I-k_Au-gIUcefirdAuizT",
                    "1b9f9d9125d2af29a8ed633c429095d9827b9ed08ae130eb1f500f6e9c99a4e2"),
    )),
    Spec("OxfordFlowers", "oxford_flowers", "oxford_flowers", "jpg", read_split_json, (
        _make_archive(f"{_VGG}/flowers/102/102flowers.tgz",
                      "md5:52808999861908f626f3c1f4e79d11fa", "jpg"),
        _make_split("OxfordFlowers", "1Pp0sRXzZFZq15zVOzKjKBu4A9i01nozT",
                    "c61bb3bbfa92da1a893a1748661a90992c34de17280698e8ac164c3ab9f83b9f"),
    ), template="a photo of a {}, a type of flower."),
    Spec("Food101", "food101", "food-101", "images", read_split_json, (
        _make_archive("http://data.vision.ee.ethz.ch/cvl/food-101.tar.gz",
                      "md5:85eeb15f3717b99a5da872d97d918f87", "images", subdirectory="food-101"),
        _make_split("Food101", "1QK0tGi096I0Ba6kggatX1ee6dJFIcEJl"),
    ), template="a photo of {}, a type of food."),
    Spec("SUN397", "sun397", "sun397", "SUN397", read_split_json, (
        _make_archive("http://vision.princeton.edu/projects/2010/SUN/SUN397.tar.gz",
                      "md5:8ca2778205c41d23104230ba66911c7a", "SUN397"),
        _make_split("SUN397", "1y2RD81BYuiyvebdN-JymPfyWYcd8_MUq"),
    )),
    Spec("DescribableTextures", "dtd", "dtd", "images", read_split_json, (
        _make_archive(f"{_VGG}/dtd/download/dtd-r1.0.1.tar.gz",
                      "md5:fff73e5086ae6bdbea199a49dfb8a4c1", "images", subdirectory="dtd"),
        _make_split("DescribableTextures", "1u3_QfB467jqHgNXC00UIzbLZRQCg2S7x",
                    "7737a3840a049bdf62cec17b559a91faf9ada38e29b97f12059b59f3dd7880f6"),
    ), template="{} texture."),
    Spec("EuroSAT", "eurosat", "eurosat", "2750", read_split_json, (
        Resource("EuroSAT.zip",
                 (f"{_HUB}/torchgeo/eurosat/resolve/c877bcd43f099cd0196738f714544e355477f3fd/"
                  "EuroSAT.zip", "http://madm.dfki.de/files/sentinel/EuroSAT.zip"),
                 "md5:c8fa014336c82ac7804f0398fcb19387", ("2750",)),
        _make_split("EuroSAT", "1Ip7yaCWFi0eaOFUGga0lUdVi_DDQth1o",
                    "0f5ff301729e8c81b3e10450ae3bedf1b3858978075d1640511e020242071248"),
    ), template="a centered satellite photo of {}."),
    Spec("UCF101", "ucf101", "ucf101", "UCF-101-midframes", read_split_json, (
        _make_drive_file("UCF-101-midframes.zip", "10Jqome3vtUA2keJkNanAiFpgbyC9Hc2O",
                         subdirectory="UCF-101-midframes", destination="UCF-101-midframes"),
        _make_split("UCF101", "1I0S0q91hJfsV9Gf4xDIjgDq4AqBNJb1y",
                    "652312ff0d168f539619c50396efa149ec82714142769932e765c09acede9666"),
    ), template="a photo of a person doing {}."),
    Spec("FGVCAircraft", "fgvc_aircraft", "fgvc_aircraft", "images", read_aircraft, (
        _make_archive(f"{_VGG}/fgvc-aircraft/archives/fgvc-aircraft-2013b.tar.gz",
                      "md5:d4acdd33327262359767eeaa97a4f732", "images", "variants.txt",
                      "images_variant_train.txt", "images_variant_val.txt",
                      "images_variant_test.txt", subdirectory="fgvc-aircraft-2013b/data"),
    ), template="a photo of a {}, a type of aircraft."),
    Spec("ImageNet", "imagenet", "imagenet", "images", read_imagenet, (
        Resource("ILSVRC2012_img_train.tar", (), "md5:1d675b47d978889d74fa0da5fadfb00e",
                 ("images/train",), _IMAGENET, destination="images/train", nested_glob="n*.tar"),
        Resource("ILSVRC2012_devkit_t12.tar.gz", (), "md5:fa75699e90414af021442c21a62c3abf",
                 ("images/val",), _IMAGENET, subdirectory="ILSVRC2012_devkit_t12/data",
                 destination=DEVKIT_DIRECTORY),
        Resource("ILSVRC2012_img_val.tar", (), "md5:29b22e2961454d5413ddabcf34fc5622",
                 ("images/val",), _IMAGENET, destination="images/val",
                 postprocess=group_val_images),
        _CLASSNAMES,
    )),
    Spec("ImageNetV2", "imagenetv2", "imagenetv2", "imagenetv2-matched-frequency-format-val",
         read_imagenet_v2, (
        _make_archive(f"{_HUB}/vaishaal/ImageNetV2/resolve/main/imagenetv2-matched-frequency.tar.gz",
                      "sha256:f0c37fdf925916b19ea1323cd9a2208cdb6959ba2c32eef2a7fc393835c9ca7c",
                      "imagenetv2-matched-frequency-format-val"),
        _CLASSNAMES,
    ), test_only=True),
    Spec("ImageNetSketch", "imagenet_sketch", "imagenet-sketch", "images", read_imagenet_variant, (
        _make_drive_file("ImageNet-Sketch.zip", "1Mj0i5HBthqH1p_yeXzsg22gZduvgoNeA",
                         subdirectory="sketch", destination="images"),
        _CLASSNAMES,
    ), test_only=True),
    Spec("ImageNetA", "imagenet_a", "imagenet-adversarial", "imagenet-a", read_imagenet_variant, (
        _make_archive(f"{_BERKELEY}/imagenet-a.tar",
                      "md5:c3e55429088dc681f30d81f4726b6595", "imagenet-a"),
        _CLASSNAMES,
    ), test_only=True),
    Spec("ImageNetR", "imagenet_r", "imagenet-rendition", "imagenet-r", read_imagenet_variant, (
        _make_archive(f"{_BERKELEY}/imagenet-r.tar",
                      "md5:a61312130a589d0ca1a8fca1f2bd3337", "imagenet-r"),
        _CLASSNAMES,
    ), test_only=True),
    Spec("CUB200", "cub200", "CUB_200_2011", "images", read_cub, (
        _make_archive(f"{_CALTECH}/65de6-vp158/files/CUB_200_2011.tgz",
                      "md5:97eceeb196236b17998738112f37df78", "images", "images.txt", "classes.txt",
                      "image_class_labels.txt", "train_test_split.txt",
                      subdirectory="CUB_200_2011"),
    ), template="a photo of a {}, a type of bird."),
    Spec("Digits", "digits", "", "", read_digits, template="a photo of the digit {}.", flips=False),
)}
# fmt: on
