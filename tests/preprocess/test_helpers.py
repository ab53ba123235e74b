import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps

from spark_dl_ml import ConfigError, DataError
from spark_dl_ml.preprocess import DecodeImages, PadSequences
from tests.pictures import encode, plain


def test_pixels_keep_their_places_and_are_normalized():
    pixels = np.random.default_rng(0).integers(0, 256, (3, 5, 3), np.uint8)
    mean, std = [0.1, 0.2, 0.3], [0.5, 1, 2]
    expected = (pixels / 255 - mean) / std
    first = DecodeImages((3, 5), mean, std)({"content": [encode(pixels)]})
    last = DecodeImages((3, 5), mean, std, channelsFirst=False)([encode(pixels)])
    assert (first.dtype, first.flags.c_contiguous) == (np.float32, True)
    np.testing.assert_allclose(first[0], expected.transpose(2, 0, 1), atol=1e-6)
    np.testing.assert_allclose(last[0], expected, atol=1e-6)


def test_every_kind_of_image_comes_out_alike():
    grey = [plain(100), plain([100, 7]), encode(np.full((9, 9), 100 * 257, np.uint16))]
    colour = [plain([10, 100, 200], (30, 20)), plain([10, 100, 200, 0])]
    colour.append(plain([10, 100, 200], kind="JPEG"))
    decoded = 255 * DecodeImages(2, channelsFirst=False)(grey + colour)
    np.testing.assert_allclose(decoded[:3], np.full((3, 2, 2, 3), 100), atol=0.01)
    np.testing.assert_allclose(decoded[3:], np.full((3, 2, 2, 3), [10, 100, 200]), atol=2)
    assert DecodeImages(2, channels=1)(grey + colour).shape == (6, 1, 2, 2)


def test_an_image_with_too_many_pixels_is_refused_by_its_header():
    small = plain(0)
    header = b"IHDR" + struct.pack(">II", 10_000, 9000) + small[24:29]
    forged = small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:]
    with pytest.raises(DataError, match="limit of 80,000,000"):
        DecodeImages(2)([forged])


@given(
    st.lists(st.lists(st.integers(-(2**63), 2**63 - 1), max_size=5), min_size=1, max_size=5),
    st.none() | st.integers(1, 6),
)
def test_padding_matches_a_naive_one(rows, length):
    values, mask = PadSequences(length, value=-1)([np.array(row, np.int64) for row in rows])
    width = length or max(1, *map(len, rows))
    assert values.dtype == np.int64
    assert values.tolist() == [(row + [-1] * width)[:width] for row in rows]
    assert mask.tolist() == [[i < len(row) for i in range(width)] for row in rows]


def test_steps_may_be_arrays_and_the_padding_may_need_a_wider_type():
    values, mask = PadSequences(value=-1)([np.uint8([[1, 2], [3, 4]]), [], np.uint8([[5, 6]])])
    assert values.tolist() == [[[1, 2], [3, 4]], [[-1, -1]] * 2, [[5, 6], [-1, -1]]]
    assert mask.sum(axis=1).tolist() == [2, 0, 1]


@pytest.mark.parametrize(
    ("use", "words"),
    [
        (lambda: DecodeImages(0), "size must be"),
        (lambda: DecodeImages(10_000), "limit"),
        (lambda: DecodeImages(2, mean=[1, 2]), "one number or 3"),
        (lambda: DecodeImages(2, std=0), "cannot be 0"),
        (lambda: DecodeImages(2)({"a": [], "b": []}), "takes one column"),
        (lambda: DecodeImages(2)(["cat.png"]), "not str.*binaryFile"),
        (lambda: PadSequences(0), "positive"),
        (lambda: PadSequences()(["text"]), "arrays of numbers"),
        (lambda: PadSequences()([np.ones((1, 2)), np.ones((1, 3))]), "one shape"),
    ],
)
def test_misuse_is_explained(use, words):
    with pytest.raises((ConfigError, DataError), match=words):
        use()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(("kind", "scale"), [("JPEG", 1), ("JPEG", 20), ("PNG", 1)])
def test_a_photo_is_upright_whichever_way_the_camera_was_held(orientation, kind, scale):
    shapes = np.random.default_rng(0).integers(0, 256, (3, 4, 3), np.uint8)
    photo = Image.fromarray(shapes).resize((40 * scale, 30 * scale))
    (tags := Image.Exif())[ExifTags.Base.Orientation] = orientation
    photo.save(file := io.BytesIO(), kind, exif=tags)
    expected = ImageOps.exif_transpose(Image.open(file)).resize((12, 20), Image.Resampling.BILINEAR)
    found = 255 * DecodeImages((20, 12), channelsFirst=False)([file.getvalue()])[0]
    assert np.abs(found - np.asarray(expected)).mean() < 1
