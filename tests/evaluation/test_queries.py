"""A model behind an API: only labels, a limit on calls, helpers, and calls that fail."""

import pytest
import torch
import toys
from optimum import smallest_changes
from torch.nn import functional as F

import epsball as eb

MODEL = toys.Wrapped(toys.linear(4, (3, 4, 4)), before=lambda images: F.avg_pool2d(images, 4))
IMAGES, LABELS = toys.problem(MODEL, 6)


def similar():
    helper = toys.Wrapped(toys.linear(4, (3, 4, 4)), before=MODEL.before)
    noise = torch.randn(4, 48, generator=torch.Generator().manual_seed(5))
    helper.model[2].weight.data += 0.1 * noise
    return helper


class Service:
    """It takes NumPy arrays, as a client would."""

    def __init__(self, scores=False, fails_at=None):
        self.calls, self.batches, self.scores, self.fails_at = 0, 0, scores, fails_at

    def __call__(self, images):
        if self.fails_at is not None and self.calls + len(images) > self.fails_at:
            raise ConnectionError("The service is down.")
        self.calls += len(images)
        self.batches += 1
        with torch.no_grad(), torch._C.DisableTorchFunction():  # as if in another process
            logits = MODEL(torch.tensor(images.numpy()))
            return logits.numpy() if self.scores else logits.argmax(1).tolist()


def assert_counted(service, queries, limit):
    assert service.calls == queries.sum()
    assert queries.max() <= limit


@pytest.mark.parametrize(("norm", "slack"), [("l2", 1.6), ("linf", 2.5)])
def test_labels_alone_come_near_a_linear_models_optimum(norm, slack):
    service = Service()
    found = eb.distance(service, IMAGES, LABELS, norm=norm, queries=1000)
    assert_counted(service, found.queries, 1000)
    assert service.batches < service.calls / 4
    assert (toys.answers(MODEL, found.images) != LABELS).all()
    assert found.distances.sum() < slack * smallest_changes(MODEL, IMAGES, LABELS, norm).sum()
    assert "weak upper bound" in found.summary["doubts"][-1]


@pytest.mark.parametrize("norm", ["l2", "linf"])
def test_a_helper_does_more_with_few_queries(norm):
    service = Service()
    helped = eb.distance(eb.load(service, gradients_from=[similar(), similar()]), IMAGES, LABELS, norm=norm, queries=70)
    assert_counted(service, helped.queries, 70)
    assert (toys.answers(MODEL, helped.images) != LABELS).all()
    assert helped.distances.sum() < 0.7 * eb.distance(Service(), IMAGES, LABELS, norm=norm, queries=70).distances.sum()


def test_a_target_is_reached_from_an_image_of_its_class():
    images, labels = toys.problem(MODEL, 24)
    targets = labels.roll(1)
    found = eb.distance(Service(), images, labels, norm="l2", targets=targets, queries=200)
    assert torch.equal(toys.answers(MODEL, found.images), targets)


@pytest.mark.parametrize("out", [None, "out"])
@pytest.mark.parametrize("scores", [False, True])
@pytest.mark.parametrize("count", [1, 6])
@pytest.mark.parametrize(
    ("job", "options"), [(eb.distance, {}), (eb.attack, {"eps": 0.1}), (eb.evaluate, {"eps": [0.001, 0.1]})]
)
def test_every_job_keeps_to_the_limit_and_reports_every_call(job, options, count, scores, out, tmp_path):
    service = Service(scores)
    result = job(service, IMAGES[:count], LABELS[:count], queries=150, out=out and tmp_path / out, **options)
    assert_counted(service, torch.tensor(result.rows.queries.to_numpy()), 150)
    assert (toys.answers(MODEL, result.images) != LABELS[:count]).all()


def test_a_limit_makes_a_black_box_of_any_model():
    seen = []

    def model(images):
        seen.append(len(images))
        return MODEL(images).argmax(1)

    assert eb.distance(model, IMAGES, LABELS, norm="l2", queries=60).queries.sum() == sum(seen) <= 60 * 6


def test_without_a_limit_labels_get_the_same_attacks():
    optimum = smallest_changes(MODEL, IMAGES, LABELS, "l2")
    report = eb.evaluate(Service(), IMAGES, LABELS, norm="l2", eps=2 * float(optimum.median()))
    assert [stage["name"] for stage in report.stages] == ["CGBA"]
    assert not report.robust[optimum <= optimum.median()].any()


@pytest.mark.parametrize("version", [None, "1"])
def test_a_call_that_raises_loses_no_answer(tmp_path, version):
    def run(service):
        return eb.distance(
            eb.load(service, version=version), IMAGES, LABELS, norm="l2", queries=300, out=tmp_path / "out"
        )

    whole = eb.distance(Service(), IMAGES, LABELS, norm="l2", queries=300)
    failing, mended = Service(fails_at=1200), Service()
    with pytest.raises(ConnectionError):
        run(failing)
    assert torch.equal(run(mended).distances, whole.distances)
    assert failing.calls + mended.calls <= 300 * 6 + 24, "only the checks of the model are made again"
    later = Service()
    run(later)
    assert (later.calls > 1000) == (version is None)


@pytest.mark.usefixtures("short_suites")
def test_an_unlike_helper_gives_a_weak_bound_that_the_model_itself_confirms():
    model = eb.load(Service(scores=True), gradients_from=similar())
    eps = 1.3 * float(smallest_changes(MODEL, IMAGES, LABELS, "linf").median())
    report = eb.evaluate(model, IMAGES, LABELS, eps=eps)
    assert torch.equal(toys.answers(MODEL, report.images) == LABELS, report.robust)
    assert report.robust.sum() <= 3
    assert "weak upper bound" in report.summary["doubts"][-1]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: eb.distance(Service(), IMAGES[:1], queries=20), "do not even pay for the checks"),
        (lambda: eb.distance(Service(), IMAGES[:1], queries=3), "has been used up"),
        (lambda: eb.distance(Service(), IMAGES, norm="l0", queries=99), "linf and l2"),
        (lambda: eb.attack(Service(True), IMAGES, None, "nes", queries=99), "cannot keep to"),
        (lambda: eb.evaluate(Service(), IMAGES, queries=99, attacks="square"), "uses them all"),
        (lambda: eb.attack(eb.load(Service(True), gradients_from=toys.cnn()), IMAGES), "have 4 and 10"),
        (
            lambda: eb.attack(
                eb.load(Service(True), gradients_from=eb.load(MODEL, capabilities={"access": "scores"})), IMAGES
            ),
            "cannot lend any",
        ),
    ],
)
def test_mistakes_are_named(call, words):
    with pytest.raises(eb.EpsballError, match=words):
        call()
