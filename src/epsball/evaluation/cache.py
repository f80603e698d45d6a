"""Which stored results may be served: those that would come out the same."""

from functools import cache
from itertools import count

import torch
from torch import Tensor

from epsball.attacks.attack import describe
from epsball.attacks.attacker import Attacker
from epsball.core.batch import evenly_spread
from epsball.core.hashing import digest
from epsball.models.classifier import Classifier
from epsball.models.model import Model
from epsball.models.scores import agree
from epsball.models.signature import Identity
from epsball.results.shards import ShardStore, ShardTable
from epsball.runtime.messages import note

_WITNESSES = 4
"""Images of each kind."""
_KINDS = ("clean", "adversarial")


class ResultCache:
    """A job's view of the shards.

    No hash sees all of a Python object. So a few images are stored with the model's scores for them, as witnesses, and
    nothing is served for a model that now scores them differently.
    """

    def __init__(self, shards: ShardStore) -> None:
        self.shards = shards
        self._witnesses = shards.table("witnesses")
        self.identity = cache(Identity)
        self.key = cache(self._checked_key)

    def table(self, kind: str, classifier: Classifier, *settings: object) -> ShardTable:
        key = self.key(classifier)
        return ShardTable() if key is None else self.shards.table(kind, key, *settings)

    def table_for(self, kind: str, attacker: Attacker) -> ShardTable:
        """Nothing is kept for an attack with a user's own part, whose code may change unseen."""
        classifier = attacker.fast_model.classifier
        if not attacker.is_storable or self.key(classifier) is None:
            return ShardTable()
        attack = describe(attacker.attack) | {"name": None}
        settings = (attacker.threat, attacker.seed, attacker.white_box, attacker.quantize, attacker.fast_model.dtype)
        # A repair is fitted to the model's examples.
        repairs = [one.repair and digest(one.classifier.examples) for one in attacker.fast_model.members]
        helper = classifier.helper and self.identity(classifier.helper).behaviour(with_gradient=True)
        return self.table(kind, classifier, self.identity(classifier).backward, repairs, helper, attack, *settings)

    def witness(self, classifier: Classifier, kind: str, images: Tensor, scores: Tensor | None = None) -> None:
        """Keeps a few of the first clean or adversarial images that the model has scored."""
        key = self.key(classifier)
        if key is None or classifier.capabilities.random or len(images) == 0 or self._witnesses.get(f"{key}-{kind}"):
            return
        chosen = evenly_spread(len(images), _WITNESSES)
        scores = classifier.verdict(images[chosen]) if scores is None else scores[chosen]
        self._witnesses.add([{"key": f"{key}-{kind}", "image": images[chosen], "scores": scores.tolist()}])

    def _checked_key(self, classifier: Classifier) -> str | None:
        """What the model's results are stored under, or None if they are not stored."""
        if self.shards.folder is None:
            return None
        name = classifier.model.name
        is_identified = self._is_identified(classifier)
        if not is_identified and classifier.meter is None:
            note(
                f"{name} computes partly outside torch, where a change cannot be seen, so its results are not kept "
                "for the next run. To keep them, load it with epsball.load(..., version=...)."
            )
            return None
        versions = [part.version for part in classifier.model.modules() if isinstance(part, Model)]
        if not is_identified:  # paid-for answers serve the job that they were cut off from, and no later one
            versions += [str(path.stat().st_mtime_ns) for path in self.shards.folder.parent.glob("summary.json")]
        graphs = [self.identity(one).forward.graph for one in (classifier, *classifier.members)]
        hashed = digest(self.identity(classifier).behaviour(), graphs, versions, classifier.capabilities.random)
        keys = (f"{hashed}-{generation}" for generation in count())
        key = next(key for key in keys if self._witnesses_agree(classifier, key))
        if not key.endswith("-0"):
            note(f"{name} no longer scores stored images as it first did, so the results from then are not used.")
        return key

    def _witnesses_agree(self, classifier: Classifier, key: str) -> bool:
        for row in filter(None, (self._witnesses.get(f"{key}-{kind}") for kind in _KINDS)):
            images = self._witnesses.images([row["key"]]).get(row["key"])
            if images is None:
                return False
            scores = classifier.verdict(classifier.place(images)).cpu()
            if not agree(scores, torch.tensor(row["scores"], dtype=scores.dtype)):
                return False
        return True

    def _is_identified(self, classifier: Classifier) -> bool:
        if classifier.model.version is not None:
            return True
        if classifier.members:
            return all(map(self._is_identified, classifier.members))
        return self.identity(classifier).forward.graph is not None
