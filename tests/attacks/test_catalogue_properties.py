"""An attack string gives the attack that its parts build."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from properties import ODD_NUMBERS, jumble, seeded, value_or_refusal

import epsball as eb
from epsball import parts
from epsball.attacks.attack import describe
from epsball.attacks.catalogue import BASES
from epsball.attacks.modifiers import MODIFIERS
from epsball.core.grammar import options_of

SHARES = st.integers(1, 100).map(lambda percent: percent / 100)
MODIFIER = st.one_of(
    SHARES.map(lambda decay: (f"mi(decay={decay})", parts.Momentum(decay=decay))),
    SHARES.map(lambda keep: (f"ma(keep={keep})", parts.MaxwellsDemon(keep=keep))),
    st.integers(1, 30).map(lambda samples: (f"vt(samples={samples})", parts.VarianceTuning(samples=samples))),
    st.sampled_from([("di", parts.DiverseInputs()), ("ti", parts.TranslationInvariance()), ("dlr", parts.Dlr())]),
)
MODIFIER_LISTS = st.lists(MODIFIER, max_size=4, unique_by=lambda pair: type(pair[1]))


@seeded
@given(st.booleans(), st.integers(1, 500), MODIFIER_LISTS, st.sampled_from(["+", " + "]), st.booleans())
def test_a_string_is_the_sum_of_its_parts(random_start, steps, modifiers, plus, in_capitals):
    text = plus.join([f"{'pgd' if random_start else 'bim'}(steps={steps})", *(name for name, _ in modifiers)])
    built = eb.Attack(parts.Ascent(steps=steps, random_start=random_start))
    for _, part in modifiers:
        built += part
    parsed = eb.parse_attack(text.upper() if in_capitals else text)
    assert describe(parsed.search) == describe(built.search)
    assert describe(parsed.objective) == describe(built.objective)
    assert eb.parse_attack(parsed.name) == parsed


@seeded
@given(
    st.sampled_from([*BASES]), st.sampled_from([*MODIFIERS]), st.sampled_from(["{0}+{1}+{1}", "{0}+{1}(no=1)", "{0}+"])
)
def test_a_repeated_part_or_an_unknown_option_is_refused(base, modifier, form):
    with pytest.raises(eb.EpsballError):
        eb.parse_attack(form.format(base, modifier))


def with_odd_options(name, part):
    options = st.dictionaries(st.sampled_from([*options_of(part), "passes"]), ODD_NUMBERS, max_size=2)
    return options.map(lambda given: name + (f"({','.join(map('='.join, given.items()))})" if given else ""))


@seeded
@given(
    jumble(*BASES, *MODIFIERS, "+", "(", ")", "=", ",", " ", "steps"),
    st.one_of([with_odd_options(name, base.attack.search) for name, base in BASES.items()]),
    st.one_of([with_odd_options(name, part) for name, part in MODIFIERS.items()]),
)
def test_no_text_crashes_the_parser(text, base, modifier):
    for written in (text, base, f"bim+{modifier}", f"{base}+{modifier}"):
        attack = value_or_refusal(eb.parse_attack, written)
        assert attack is None or attack.search.steps >= 1
