"""A study file expands into the grid that it describes, under names that do not change."""

import json
from itertools import product

import pytest
import toys
from hypothesis import given
from hypothesis import strategies as st
from properties import seeded, value_or_refusal

from epsball.study.planning import prepare


@pytest.fixture(scope="module")
def cells_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    toys.save_stripes(folder / "a.npz", 3)
    (folder / "a.py").touch()

    def cells_of(header, keys):
        lines = [f"{key} = {value}" for key, value in ({"name": '"a"', "data": '"a.npz"'} | keys).items()]
        (folder / "study.toml").write_text("\n".join([header, *lines]))
        return prepare(folder / "study.toml", folder)[1]

    return cells_of


def some(*values):
    return st.lists(st.sampled_from(values), min_size=1, max_size=3, unique=True)


@seeded
@given(
    st.fixed_dictionaries(
        {"seeds": some(0, 1, 7), "model": some("a.py:f", "a.py:g")},
        optional={"attack": some("fgsm", "mim+ma"), "eps": some("0.1", "8/255"), "limit": some(1, 2, 3)},
    )
)
def test_each_combination_has_one_cell_and_its_own_folder(cells_of, grid):
    cells = cells_of("[[attack]]", {key: json.dumps(values) for key, values in grid.items()})
    given_values = [cell.options | {"seeds": cell.seed, "model": cell.options["model"].text} for cell in cells]
    assert sorted(tuple(one[key] for key in grid) for one in given_values) == sorted(product(*grid.values()))
    assert len({cell.folder for cell in cells}) == len(cells)
    varying = {key for key, values in grid.items() if len(values) > 1} - {"seeds"}
    assert all(set(cell.varied) == varying for cell in cells)


ODD_VALUES = ['"x"', '""', '"@a"', '"@a/"', '"{p}"', '"."', "0", "-1", "1.5", "[]", "[1, 2]", "{}", "{p = 1}", "true"]


@seeded
@given(
    st.sampled_from(["[[evaluate]]", "[evaluate]", "[[attack]]", "[[train]]", "[models]", "[data]", ""]),
    st.dictionaries(
        st.sampled_from(["name", "model", "data", "eps", "norm", "sweep", "seeds", "published", "heads", "attacks"]),
        st.sampled_from(ODD_VALUES),
        max_size=2,
    ),
)
def test_no_file_crashes_the_reader(cells_of, header, changes):
    assert value_or_refusal(cells_of, header, {"model": '"a.py:f"'} | changes) != []


@pytest.mark.parametrize(
    ("kind", "keys", "name", "folder"),
    [
        ("attack", {}, "a", "00b4af8e9e"),
        ("attack", {"attack": '["fgsm", "bim"]', "eps": "[0.1, 0.2]", "aim": 3}, "a 0.1 fgsm", "a186df5010"),
        ("evaluate", {"eps": "[0.1, 0.2]", "suite": '"Fast"', "limit": "[1, 2]"}, "a 1", "e591071ecc"),
        ("train", {"recipe": '["fgsm", "pgd"]', "batch_size": "[8, 16]", "averaging": 0}, "a 8 fgsm", "6acccbd6ce"),
    ],
)
def test_cells_keep_the_names_and_folders_of_released_studies(cells_of, kind, keys, name, folder):
    first = cells_of(f"[[{kind}]]", {"model": '"a.py:f"'} | keys)[0]
    assert (first.name, first.folder) == (name, f"cells/a/{folder}-seed0")


def test_further_attacks_are_taken_whole_and_give_an_evaluation_another_folder(cells_of):
    (plain,) = cells_of("[[evaluate]]", {"model": '"a.py:f"'})
    (stronger,) = cells_of("[[evaluate]]", {"model": '"a.py:f"', "attacks": '["pgd", "square"]'})
    assert stronger.attacks == ["pgd", "square"]
    assert stronger.folder != plain.folder
