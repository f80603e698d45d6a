"""The names of a model's classes, from a list or from the data."""

import json

import pytest
import toys

import epsball as eb
from epsball.cli.options import Loading
from epsball.evaluation.samples import Samples

NAMES = ["ship", "sports car, coupe", "truck"]
CNN = f"{toys.__file__}:untrained"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffship\r\n\r\nsports car, coupe \r\ntruck\r\n\r\n",
        "0 ship\n1 sports car, coupe\n2 truck\n",
        "3. truck\n1. ship\n2. sports car, coupe\n",
        'id,class_name\n0,ship\n1,"sports car, coupe"\n2,truck\n',
        'Export,,\n,,\nid,name,remarks\n0,ship,new\n1,"sports car, coupe",\n2,truck,old\n',
        "Name;Index\nship;0\nsports car, coupe;1\ntruck;2\n",
        'Class,,\nship,,\n"sports car, coupe",,\ntruck,,\n',
        'ship, "sports car, coupe", truck',
        "{0: 'ship',\n 1: 'sports car, coupe',\n 2: 'truck'}",
        json.dumps(NAMES),
        json.dumps({"id2label": dict(enumerate(NAMES))}),
        json.dumps({"truck": 2, "ship": 0, "sports car, coupe": 1}),
    ],
)
def test_class_lists_as_people_save_them(tmp_path, text):
    (tmp_path / "classes.txt").write_bytes(text.encode())
    assert list(Loading(classes=tmp_path / "classes.txt").load(CNN, 0).class_names) == NAMES


def test_numbers_that_belong_to_the_names_stay(tmp_path):
    for names in (["20 km/h", "30 km/h", "50 km/h"], ["type 0", "type 1", "type 2"], ["0", "1", "2"]):
        (tmp_path / "classes.txt").write_text("\n".join(names))
        assert list(Loading(classes=tmp_path / "classes.txt").load(CNN, 0).class_names) == names


@pytest.mark.parametrize("folder", ["n00000007", "truck"])
def test_a_list_with_wordnet_ids_serves_labels_of_either_kind(tmp_path, folder):
    (tmp_path / "classes.txt").write_text("n00000009 ship\nn00000008 car, auto\nn00000007 truck\n")
    toys.save(toys.pictures(1)[0], tmp_path / "data" / folder / "a.png")
    model = Loading(classes=tmp_path / "classes.txt").load(CNN, 0)
    assert eb.attack(model, tmp_path / "data", eps=0, allow_low_accuracy=True).rows.label.tolist() == [2]


@pytest.mark.parametrize(
    ("text", "cause"), [("ship\ntruck\n", "3 classes, but 2 class names"), ("0 a\n1 b\n3 c\n", "where 2 is due")]
)
def test_a_list_that_does_not_fit_is_refused(cli, tmp_path, text, cause):
    (tmp_path / "classes.txt").write_text(text)
    toys.save(toys.pictures(1)[0], tmp_path / "a.png")
    code, _, errors = cli("attack", tmp_path / "a.png", "--model", CNN, "--classes", tmp_path / "classes.txt")
    assert (code, cause in errors) == (2, True)


def test_the_datas_own_names_serve_a_model_that_has_none(tmp_path):
    for name in ("train/car/a.png", "train/ship/a.png", "train/truck/a.png", "test/truck/a.png", "test/car/a.png"):
        toys.save(toys.pictures(1)[0], tmp_path / name)
    samples = Samples.of(eb.dataset(tmp_path), eb.load(toys.cnn(3)), "cpu", None)
    assert (samples.class_names, samples.labels.tolist()) == (["car", "ship", "truck"], [0, 2])
