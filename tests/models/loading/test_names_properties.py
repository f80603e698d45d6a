"""A model's name splits into the members, weights and defences that were written."""

from hypothesis import given
from hypothesis import strategies as st
from properties import jumble, seeded, value_or_refusal

from epsball.models.defences import BitDepth, Jpeg, RandomResize
from epsball.models.loading.load import check_name
from epsball.models.loading.names import split_name, split_weights

ARCHITECTURES = st.sampled_from(["resnet18.a1_in1k", "torchvision:resnet18", "owner/name", "my nets/a.py:build"])
MEMBERS = st.tuples(ARCHITECTURES, st.sampled_from([None, "w.pt", "runs/lr=0.1/best.pt", "C:\\w.pt"]))
DEFENCES = st.one_of(
    st.integers(1, 100).map(lambda quality: (f"jpeg(quality={quality})", Jpeg(quality))),
    st.integers(1, 8).map(lambda depth: (f"BITS( depth = {depth} )", BitDepth(depth))),
    st.just(("resize", RandomResize())),
)


@seeded
@given(st.lists(MEMBERS, min_size=1, max_size=3), st.lists(DEFENCES, max_size=3), st.sampled_from(["+", " + "]))
def test_a_name_gives_back_what_it_was_made_of(members, defences, plus):
    written = ["=".join(filter(None, member)) for member in members]
    found, found_defences = split_name(plus.join([*written, *(text for text, _ in defences)]))
    assert [split_weights(member) for member in found] == members
    assert found_defences == [defence for _, defence in defences]


@seeded
@given(jumble("resnet18", ".a1_in1k", "torchvision:", "cifar-", "wrn-", "a.py", "jpeg", *":+()=/~\0", most=5))
def test_no_text_crashes_the_parser(text):
    members, _ = value_or_refusal(split_name, text) or ([], [])
    for member in members:
        assert member in text
        value_or_refusal(check_name, member)
