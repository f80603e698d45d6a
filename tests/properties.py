"""What the property tests share."""

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

import epsball as eb

seeded = settings(
    max_examples=60, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)

ODD_NUMBERS = st.sampled_from(["0", "3", "0.5", "8/255", "-1", "1e400", "1e30", "nan", "1/0", "٣", "true", "9" * 5000])


def jumble(*pieces, most=8):
    """Text that is mostly a mistake."""
    return st.lists(st.one_of(st.sampled_from(pieces), ODD_NUMBERS, st.text(max_size=3)), max_size=most).map("".join)


def value_or_refusal(parse, *arguments):
    """None for epsball's own error. Any other would reach the user as a crash, and fails the test."""
    try:
        return parse(*arguments)
    except eb.EpsballError:
        return None
