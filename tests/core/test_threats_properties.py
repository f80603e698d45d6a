"""A budget means what arithmetic says, however it is written."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from properties import jumble, seeded, value_or_refusal

import epsball as eb
from epsball.core.threats import parse_threat

NORMS = {"linf": "linf", "Linf": "linf", "L_inf": "linf", "inf": "linf", "l2": "l2", "L-2": "l2", "2": "l2"}


@seeded
@given(
    st.integers(0, 255), st.sampled_from(["{}/255", " {} / 255 ", "{}.0/255", "{}0/2550"]), st.sampled_from([*NORMS])
)
def test_a_fraction_is_its_quotient(levels, form, norm):
    threat = parse_threat(form.format(levels), norm)
    assert (threat.norm, threat.eps) == (NORMS[norm], pytest.approx(levels / 255, rel=1e-15))


@seeded
@given(st.floats(0, 1, allow_subnormal=False), st.sampled_from([float, repr]), st.sampled_from(["linf", "l2"]))
def test_a_number_is_kept_exactly_and_its_label_reads_back(eps, written, norm):
    threat = parse_threat(written(eps), norm)
    assert threat.eps == eps
    assert parse_threat(threat.label, norm).eps == pytest.approx(eps, rel=1e-5)


@seeded
@given(
    st.one_of(
        st.tuples(st.floats(max_value=-1e-9) | st.sampled_from([math.inf, math.nan]), st.sampled_from([*NORMS, "l0"])),
        st.tuples(st.floats(1.001), st.just("linf")),
        st.tuples(st.integers(0, 99).map(lambda whole: whole + 0.5), st.just("l0")),
    )
)
def test_a_budget_outside_the_norms_range_is_refused(budget):
    with pytest.raises(eb.EpsballError):
        parse_threat(*budget)


@seeded
@given(jumble("/", ".", " ", "e", ",", "255", most=4), st.sampled_from(["linf", "l2", "l0"]))
def test_no_text_crashes_the_parser(text, norm):
    threat = value_or_refusal(parse_threat, text, norm)
    assert threat is None or 0 <= threat.eps < math.inf
