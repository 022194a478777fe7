"""The source `arrays`: any layout of the same numbers reads alike, and a bad file is named."""

import io
import pickle
import random
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from data_support import listing_of
from framework.config.schema import ArraysArgs
from framework.data.sources import arrays as array_files
from framework.data.sources.arrays import read_array_inputs
from framework.host.errors import InputError
from support import run

X = np.arange(24).reshape(6, 4) / 4
Y = np.array([0, 1, 2, 0, 1, 2])
CACHE = Path("cache")


def read(root="d.npz", kind="classification", **args):
    return listing_of("arrays", root, kind, args=args, cache_dir=str(CACHE))


def saved(kind="classification", **arrays):
    # A new name, as Windows can't replace a file that is mapped.
    np.savez(name := f"d{len(list(Path().iterdir()))}.npz", **arrays)
    return read(name, kind)


def inputs_of(listing, split="train"):
    inputs, _, rows = listing.splits[split]
    return inputs[rows]


def labels_of(listing, split="train"):
    return listing.splits[split].labels.tolist()


def save_files(files):
    for name, content in files.items():
        Path("d", name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, dict):
            np.savez(Path("d", name), **content)
        else:
            np.save(Path("d", name), content)


@pytest.mark.parametrize(
    "files",
    [
        {"all.npz": {"X_train": X, "Y_train": Y, "X_test": X[:2], "Y_test": Y[:2], "notes": np.array([{}])}},
        {"a.npz": {"trainImages": X, "trainLabels": Y, "testImages": X[:2], "testLabels": Y[:2]}},
        {"train.npz": {"inputs": X, "targets": Y}, "test.npz": {"arr_0": X[:2], "arr_1": Y[:2]}},
        {"train_x.npy": X, "train_y.npy": Y, "x-test.npy": X[:2], "y-test.npy": Y[:2], "._x.npy": Y},
        {"k49-train-imgs.npz": {"arr_0": X}, "k49-train-labels.npz": {"arr_0": Y}}
        | {"k49-test-imgs.npy": X[:2], "k49-test-labels.npy": Y[:2]},
        {"train/x.npy": X, "train/y.npy": Y, "test/x.npy": X[:2], "test/y.npy": Y[:2]},
    ],
    ids=lambda files: next(iter(files)),
)
def test_usual_names_and_layouts_read_alike(files):
    save_files(files)
    listing = read("d")
    assert inputs_of(listing).tolist() == X.tolist()
    assert labels_of(listing, "test") == [0, 1]
    assert listing.fingerprint == saved(x=X, y=Y, x_test=X[:2], y_test=Y[:2]).fingerprint


def test_other_names_are_given_in_args_and_a_split_without_labels_is_left_out(caplog):
    np.savez("d.npz", waves_train=X, kinds_train=Y, waves_test=X)
    assert list(read(inputs="waves", target="kinds_train").splits) == ["train"]
    assert "d.npz[waves_test] has no labels, and is left out" in caplog.text
    with pytest.raises(InputError, match=r"no array that is named as the inputs.*d.npz\[waves_train\]"):
        read()
    with pytest.raises(InputError, match=r"data\.args\.target is kind, .* Did you mean kinds"):
        read(inputs="waves", target="kind")


@pytest.mark.windows
def test_order_and_type_in_memory_change_nothing():
    assert saved(x=X, y=Y).fingerprint[:16] == "6d2dc4d4dd1b6319"
    forms = [np.asfortranarray(X), *(X.astype(kind) for kind in (">f8", ">f4", "f2", np.longdouble))]
    labels = [Y[:, None], np.eye(3)[Y], Y.astype(">u2"), Y.astype("f2"), Y.astype("S1")]
    for x, y in zip(forms, labels, strict=True):
        listing = saved(x=x, y=y)
        batch = inputs_of(listing)
        assert batch.tolist() == X.tolist()
        assert labels_of(listing) == Y.tolist()
        assert batch.dtype in (np.float32, np.float64)
        assert batch.flags.writeable
        assert listing.fingerprint == saved(x=X, y=Y).fingerprint
    assert len({saved(x=x, y=y).fingerprint for x, y in [(X, Y), (X + 1, Y), (X, Y[::-1])]}) == 3


def test_only_uint8_of_an_images_shape_is_images(caplog):
    pixels = np.random.default_rng(0).integers(256, size=(6, 3, 5, 7), dtype=np.uint8)
    for x, expected in (
        (pixels, pixels),
        (pixels.transpose(0, 2, 3, 1).copy(), pixels),
        (pixels[:, 0], pixels[:, :1]),
    ):
        listing = saved(x=x, y=Y)
        assert listing.splits["train"].inputs.holds_images
        np.testing.assert_array_equal(inputs_of(listing), expected, strict=True)
    for x, shape in (pixels / 255, (6, 3, 5, 7)), (pixels[:, 0, 0], (6, 7)), (Y > 0, (6, 1)):
        store = saved(x=x, y=Y).splits["train"].inputs
        assert not store.holds_images
        assert store.shape == shape
    saved(x=pixels.transpose(0, 2, 3, 1) / 255, y=Y)
    assert caplog.text.count("If it holds images, save it as uint8") == 1


def test_nan_is_found_at_the_start_or_in_a_large_array_with_its_batch(monkeypatch):
    x, y = np.where(np.arange(5000) == 1, np.nan, 0), np.arange(5000) % 2
    with pytest.raises(InputError, match="row 1: holds nan"):
        saved(x=x, y=y)
    monkeypatch.setattr("framework.data.sources.arrays.MAX_CHECKED_BYTES", 0)
    listing = saved(x=x, y=y)
    with pytest.raises(InputError, match="row 1: holds nan"):
        inputs_of(listing)


def test_labels_of_each_kind():
    assert saved(x=X, y=np.array(list("bäabäa"))).classes == ["a", "b", "ä"]
    sparse = saved(x=X, y=Y * 5 - 1)
    assert sparse.classes == ["-1", "4", "9"]
    assert labels_of(sparse) == Y.tolist()
    assert saved(x=X, y=Y, classes=["owl", "cat", "dog"]).classes == ["owl", "cat", "dog"]
    assert labels_of(saved("multilabel", x=X, y=X[:, :2] > 1))[:2] == [[0, 0], [0, 1]]
    assert labels_of(saved("regression", x=X, y=X[:, 1]))[:2] == [[0.25], [1.25]]


class Trap:
    def __reduce__(self):
        return open, ("unpickled", "w")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"y": Y[:5]}, r"\[x\] has the shape \[6, 4\], but d0.npz\[y\] has \[5\]"),
        ({"x": np.where(X == 2, np.nan, X)}, r"\[x\], row 2: holds nan"),
        ({"y": np.where(Y == 1, np.nan, Y)}, r"\[y\]: row 1 has nan"),
        ({"y": X[:, 1]}, "holds quantities, not classes"),
        ({"y": np.ones((6, 2))}, "row 0 has 2. That many classes are marked"),
        ({"y": np.ones((6, 2, 2))}, r"has the shape \[6, 2, 2\]"),
        ({"x": np.array([Trap()] * 6)}, "holds Python objects"),
        ({"y": np.array([Trap()] * 6)}, "holds Python objects"),
        ({"x": X.astype(str)}, "which can't be inputs"),
        ({"x": X[:0], "y": Y[:0]}, "so no samples"),
        ({"x_val": X[:, :3], "y_val": Y}, r"\[x_val\]: has samples of \[3\] float64, but train has \[4\]"),
        ({"x_val": X, "y_val": Y + 1}, r'\[y_val\], row 2: has the label "3", which train does not have'),
    ],
)
def test_what_cannot_be_used_is_named(arrays, message):
    with pytest.raises(InputError, match=message):
        saved(**{"x": X, "y": Y, **arrays})
    assert not Path("unpickled").exists()


def test_a_cut_or_damaged_file_is_named_and_never_a_traceback():
    save_files({"x.npy": X, "y.npy": Y})
    Path("d/x.npy").write_bytes(Path("d/x.npy").read_bytes()[:-8])
    with pytest.raises(InputError, match=r"x\.npy: is cut short: it has 312 bytes, and needs 320"):
        read("d")
    Path("p.npy").write_bytes(pickle.dumps(Trap()))
    with pytest.raises(InputError, match="is no NumPy array"):
        read("p.npy")
    rng, refused = random.Random(0), 0
    for number in range(300):
        rng.choice([np.savez, np.savez_compressed])(file := io.BytesIO(), x=X, y=Y)
        content, at = bytearray(file.getvalue()), rng.randrange(file.tell())
        content[at : rng.choice([at + 1] * 5 + [None])] = [rng.randrange(256)]
        Path(f"{number}.npz").write_bytes(content)
        try:
            read(f"{number}.npz")
        except InputError:
            refused += 1
    assert refused > 100


@pytest.mark.windows
def test_arrays_are_mapped_in_place_or_unpacked_once_and_travel_as_a_path(monkeypatch):
    x, y = np.random.default_rng(0).random((3000, 8)), np.arange(3000) % 2
    store = saved(x=x, y=y).splits["train"].inputs
    assert len(pickle.dumps(store)) < 1000
    assert not CACHE.exists()
    assert pickle.loads(pickle.dumps(store))[np.array([7, 2])].tolist() == x[[7, 2]].tolist()
    np.savez_compressed("d.npz", x=x, y=y)
    unpacks, unpack = [], array_files._unpack
    monkeypatch.setattr(array_files, "_unpack", lambda *given: (unpacks.append(given), unpack(*given)))
    with ThreadPoolExecutor(3) as threads:
        assert all(threads.map(lambda _: np.array_equal(inputs_of(read()), x), range(3)))
    assert len(unpacks) == 2
    copy = max(CACHE.glob("*.npy"), key=lambda path: path.stat().st_size)
    copy.write_bytes(copy.read_bytes()[:500])
    assert np.array_equal(inputs_of(read()), x)
    assert len(unpacks) == 3


def test_an_archive_beyond_the_limits_is_refused_before_it_is_unpacked(monkeypatch):
    monkeypatch.setattr(array_files, "ANY_RATIO_UP_TO_BYTES", 1 << 20)
    np.savez_compressed("d.npz", x=np.zeros((6, 1 << 16)), y=Y)
    with pytest.raises(InputError, match=r"would unpack to 3,145,856 bytes.*200 times its packed size"):
        read()
    assert not CACHE.exists()
    for count, length in (1001, 1), (20, 60_000):
        with zipfile.ZipFile("many.npz", "w") as archive:
            for number in range(count):
                archive.writestr(f"{number:0{length}}.npy", "")
        with pytest.raises(InputError, match="more than the limit of 1000 arrays"):
            read("many.npz")


def test_inputs_for_predicting_need_no_labels():
    np.save("new.npy", X)
    np.savez_compressed("d.npz", x_train=X, y_train=Y, x_test=X[:2])
    assert [len(read_array_inputs(Path(name), ArraysArgs(), CACHE)) for name in ("new.npy", "d.npz")] == [
        6,
        2,
    ]


def test_a_model_learns_from_images_in_an_archive():
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=300)
    np.savez_compressed(
        "d.npz", images=(rng.integers(50, size=(300, 6, 6, 3)).T + y * 90).T.astype("u1"), labels=y
    )
    summary = run("data.source=arrays", "data.root=d.npz", "training.epochs=10")
    assert summary["metrics"]["test/accuracy"] > 0.9
