"""scikit-learn's two real photographs, as two classes with any number of images."""

from PIL import Image
from sklearn.datasets import load_sample_image

#: The file of each class. A spreadsheet would read the first name as a formula.
PHOTOS = {"=flower": "flower.jpg", "pagoda": "china.jpg"}


def crop_photo(classname, index):
    """Return the photograph of `classname`, rotated and cropped differently for each `index`."""
    photo = Image.fromarray(load_sample_image(PHOTOS[classname]))
    return photo.rotate(4 * index).crop((60 + 25 * index, 30, 380 + 25 * index, 390))
