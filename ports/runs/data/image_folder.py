"""Image folders: one file list and one class order, for both frameworks and both loaders."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from ports.errors import PortsError, listed
from ports.image_files import has_images, is_image, list_images, visible_entries
from ports.runs.data.dataset import DataSet, Split
from ports.runs.randomness import Stream, generator

TRAIN = ("train", "training")
HELD_OUT = ("val", "validation", "valid", "test", "testing")  # by preference
HELD_OUT_SHARE = 0.2

Classes = dict[str, list[Path]]


def read_image_folder(root: Path, seed: int, say: Callable[[str], None]) -> DataSet:
    train_folder, held_out_folder = _find_splits(root, say)
    classes = _read_classes(train_folder, say)
    if len(classes) < 2:
        raise PortsError(
            f"{train_folder} needs a folder of images for each class, and at least two; "
            f"it has {', '.join(classes) or 'none'}."
        )
    names = sorted(classes)
    if held_out_folder is None:
        train, held_out = _split_by_seed(classes, seed)
        if not any(held_out.values()):
            raise PortsError(f"{root} has one image in each class, so none can be held out.")
        unsplit = _labelled(classes, names)
        return DataSet(_labelled(train, names), _labelled(held_out, names), names, unsplit)
    held_out = _read_classes(held_out_folder, say)
    if unseen := sorted(held_out.keys() - classes.keys()):
        raise PortsError(
            f"{held_out_folder} has classes that {train_folder} lacks:", *listed(unseen)
        )
    return DataSet(_labelled(classes, names), _labelled(held_out, names), names)


def _subfolders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in visible_entries(folder) if entry.is_dir()]


def _has_classes(folder: Path) -> bool:
    return any(map(has_images, _subfolders(folder)))


def _find_splits(root: Path, say: Callable[[str], None]) -> tuple[Path, Path | None]:
    """The folder of training classes, and that of held-out classes if there is one."""
    folders = [folder for folder in _subfolders(root) if has_images(folder)]
    named = {folder.name.lower(): folder for folder in folders}
    # A folder named "train" with pictures of trains in it is a class.
    train, held_out = (
        next((named[n] for n in names if n in named and _has_classes(named[n])), None)
        for names in (TRAIN, HELD_OUT)
    )
    if train is None:
        if held_out or (len(named) > 1 and named.keys() <= {*TRAIN, *HELD_OUT}):
            raise PortsError(f"{root} has no train/ folder with a folder for each class in it.")
        return root, None
    others = [folder for folder in folders if folder not in (train, held_out)]
    if held_out is None and (unknown := [f.name for f in others if f.name.lower() not in HELD_OUT]):
        raise PortsError(
            f"{root} has {train.name}/ beside {', '.join(unknown[:5])}, which may be classes or "
            "splits. Name the held-out folder val, or put the images of each class right in it."
        )
    for folder in others:
        say(f"Not using {folder}.")
    return train, held_out


def _read_classes(folder: Path, say: Callable[[str], None]) -> Classes:
    classes = {child.name: list_images(child) for child in _subfolders(folder)}
    for name in [name for name, images in classes.items() if not images]:
        say(f"Not using {folder / name}: it holds no images.")
        del classes[name]
    if classes and (loose := sum(map(is_image, visible_entries(folder)))):
        say(f"Not using the {loose:,} image(s) in {folder} that are in no class folder.")
    return classes


def _split_by_seed(classes: Classes, seed: int) -> tuple[Classes, Classes]:
    random = generator(seed, Stream.SPLIT)
    train, held_out = {}, {}
    for name, images in classes.items():
        count = min(max(1, round(HELD_OUT_SHARE * len(images))), len(images) - 1)
        order = random.permutation(len(images))
        held_out[name] = [images[index] for index in np.sort(order[:count])]
        train[name] = [images[index] for index in np.sort(order[count:])]
    return train, held_out


def _labelled(classes: Classes, names: list[str]) -> Split:
    groups = [classes.get(name, []) for name in names]
    labels = np.repeat(np.arange(len(names), dtype=np.int64), [len(group) for group in groups])
    return Split([path for group in groups for path in group], labels)
