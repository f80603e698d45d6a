"""Whatever is typed, each parser gives a sound value or our own error."""

import math
from contextlib import suppress

import pytest
import toys
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import epsball as eb
from epsball.attacks.catalogue import BASES, MODIFIERS
from epsball.core.grammar import options_of
from epsball.core.threats import parse_threat
from epsball.models.loading.load import check_name
from epsball.models.loading.names import split_name
from epsball.study import dry_run

seeded = settings(
    max_examples=300, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)

NUMBERS = st.sampled_from(["0", "1", "3", "0.5", "8/255", "-1", "1e400", "1e30", "nan", "1/0", "٣", "true", "9" * 5000])


def jumble(*pieces, most=8):
    return st.lists(st.one_of(st.sampled_from(pieces), NUMBERS, st.text(max_size=3)), max_size=most).map("".join)


def term(name, part):
    options = st.dictionaries(st.sampled_from([*options_of(part), "passes"]), NUMBERS, max_size=2)
    return options.map(lambda given: name + (f"({','.join(map('='.join, given.items()))})" if given else ""))


@seeded
@given(
    st.one_of(jumble("/", ".", " ", "e", ",", "255"), st.floats(), st.integers()), st.sampled_from(["linf", "l2", "l0"])
)
def test_eps(eps, norm):
    with suppress(eb.EpsballError):
        threat = parse_threat(eps, norm)
        assert 0 <= threat.eps <= (1 if norm == "linf" else math.inf)
        assert parse_threat(threat.label, norm).eps == pytest.approx(threat.eps, rel=1e-5)


@seeded
@given(
    st.one_of(
        jumble(*BASES, *MODIFIERS, "+", "(", ")", "=", ",", " ", "steps"),
        st.tuples(
            st.one_of([term(name, base.attack.search) for name, base in BASES.items()]),
            st.one_of([term(name, part) for name, part in MODIFIERS.items()]),
        ).map("+".join),
    )
)
def test_attack_strings(text):
    with suppress(eb.EpsballError):
        attack = eb.parse_attack(text)
        assert attack.search.steps >= 1
        assert eb.parse_attack(attack.name) == attack


@settings(seeded, max_examples=150)
@given(
    jumble(
        "resnet18",
        ".a1_in1k",
        "torchvision:",
        "cifar-",
        "wrn-",
        "a.py",
        ":",
        "+",
        "jpeg",
        "(",
        ")",
        "=",
        "/",
        "~",
        "\0",
    )
)
def test_model_names(text):
    with suppress(eb.EpsballError):
        members, _ = split_name(text)
        for member in members:
            check_name(member)
        assert all(member in text for member in members)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("table")
    for name, image in zip(("a.png", "1.png"), toys.pictures(2), strict=True):
        toys.save(image, folder / name)
    return folder


@seeded
@given(
    st.sampled_from(["", "file,label\n", "\ufeffID;Class;Target\r\n"]),
    st.one_of(
        jumble("a.png", "a", "a,0\n", ",", ";", "\t", "\n", "\r", '"', "\\", "..", "\0", most=12).map(str.encode),
        st.binary(),
    ),
)
def test_label_tables(folder, header, body):
    (folder / "labels.csv").write_bytes(header.encode() + body)
    with suppress(eb.EpsballError):
        data = eb.dataset(folder)
        assert set(data.names) <= {"a.png", "1.png"}
        assert len(data.labels or data.rows) == len(data) > 0


VALUES = st.sampled_from(
    ['"x"', '""', '"@a"', '"@a/"', '"{p}"', '"."', "0", "-1", "1.5", "[]", "[1, 2]", "{}", "{p = 1}", "true"]
)


@settings(seeded, max_examples=100)
@given(
    st.sampled_from(["[[evaluate]]", "[evaluate]", "[[attack]]", "[[train]]", "[models]", "[data]", ""]),
    st.dictionaries(
        st.sampled_from(["name", "model", "data", "eps", "sweep", "seeds", "published", "heads"]), VALUES, max_size=2
    ),
)
def test_study_files(folder, header, changes):
    keys = {"name": '"a"', "model": '"a.py:f"', "data": '"a.png"'} | changes
    (folder / "a.py").touch()
    (folder / "study.toml").write_text("\n".join([header, *map(" = ".join, keys.items())]))
    with suppress(eb.EpsballError):
        assert dry_run(folder / "study.toml")["cells"]
