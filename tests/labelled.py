"""Labels in other forms than the COCO JSON that the fixtures have."""

import json
import shutil

from ict.data.labels import read_labels


def read_scenes(path, folder):
    labels = read_labels([path], [folder.root])
    return labels.scenes, labels.counts


def objects_of(root):
    """From root/instances.json: the class names, and by photo its (class number, left, top, right, bottom)."""
    coco = json.loads((root / "instances.json").read_text())
    numbers = {category["id"]: number for number, category in enumerate(coco["categories"])}
    images = {image["id"]: image for image in coco["images"]}
    objects = {image["file_name"]: [] for image in coco["images"]}
    for item in coco["annotations"]:
        image, (x, y, w, h) = images[item["image_id"]], item["bbox"]
        width, height = image["width"], image["height"]
        box = (x / width, y / height, (x + w) / width, (y + h) / height)
        objects[image["file_name"]].append((numbers[item["category_id"]], *box))
    return [category["name"] for category in coco["categories"]], objects


def box_line(number, left, top, right, bottom):
    return f"{number} {(left + right) / 2} {(top + bottom) / 2} {right - left} {bottom - top}"


def written(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def write_yolo(root, out, images="{}/images", labels="{}/labels", line=box_line):
    """The photos and label files, but no class names. Every other photo is in train, the rest in valid."""
    for index, (name, objects) in enumerate(objects_of(root)[1].items()):
        split = ("train", "valid")[index % 2]
        written((out / labels.format(split) / name).with_suffix(".txt"), "".join(line(*one) + "\n" for one in objects))
        if images:
            (out / images.format(split)).mkdir(parents=True, exist_ok=True)
            shutil.copy(root / "images" / name, out / images.format(split))
    return out


def write_table(root, path):
    names, objects = objects_of(root)
    rows = [f"{photo},{'; '.join(names[one[0]] for one in found)}\n" for photo, found in objects.items()]
    return written(path, "image,objects\n" + "".join(rows))
