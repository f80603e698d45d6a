"""Attack strings."""

import pytest
from attack_helpers import example_file

import epsball as eb
from epsball import parts
from epsball.attacks.catalogue import without_files


@pytest.mark.parametrize(("text", "same"), [("DIM", "mim+di"), (" Mim + TI ", "tim"), ("mim+ma+se", "bim+se+mi+ma")])
def test_spellings_of_one_attack(text, same):
    assert eb.parse_attack(text) == eb.parse_attack(same)


@pytest.mark.parametrize(
    ("text", "cure"),
    [
        ("mimm", "Did you mean 'mim'"),
        ("ma", "mim\\+ma"),
        ("mim+se+tr", "not both"),
        ("dim+di", "twice"),
        ("mim+ma(kep=0.5)", "Did you mean 'keep'"),
        ("mim+ma(keep=2)", "keep must lie in"),
        ("mim(steps=1.5)", "whole number"),
        ("mim(share=0)", r"must lie in \(0, inf\)"),
        ("mim(restarts=0)", r"must lie in \[1, inf\)"),
        ("square(area=1.5)", r"must lie in \(0, 1\]"),
        ("apgd+mi", "shapes steps"),
        ("mim+", "Write it like"),
    ],
)
def test_bad_attack_strings_name_the_cure(text, cure):
    with pytest.raises(eb.EpsballError, match=cure):
        eb.parse_attack(text)


def test_the_paper_has_24_different_attacks():
    assert len({eb.parse_attack(name) for name in eb.PAPER_ATTACKS}) == 24


def test_a_file_is_a_base_or_a_modifier_by_what_it_defines(tmp_path):
    (tmp_path / "My Parts").mkdir()
    blur, simba = (example_file(name, tmp_path / "My Parts") for name in ("blur.py", "simba.py"))
    attack = eb.parse_attack("My Parts/simba.py:Simba(GRID=2) + My Parts/blur.py:Blur + Margin", tmp_path)
    assert (attack.search.grid, len(attack.objective.views), attack.objective.loss) == (2, 1, parts.Margin())
    for text, error in ((f"{blur}:Blur", "is no Search"), (f"mim+{simba}:Simba", "is no View")):
        with pytest.raises(eb.EpsballError, match=error):
            eb.parse_attack(text)


def test_files_can_be_left_out_unread():
    assert without_files("a/b.py:Mine(steps=3)+ma+ c.py:Blur(most=1)+di") == "pgd+ma+di"
