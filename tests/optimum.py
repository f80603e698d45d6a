"""The smallest change that fools a linear model, by other means than epsball's."""

import numpy as np
import torch
from scipy.optimize import Bounds, LinearConstraint, brentq, linprog, minimize


def smallest_changes(model, images, labels, norm, targets=None):
    """One class has to overtake the label, or with `targets`, the target every class. Counts take no targets."""
    weights = torch.autograd.functional.jacobian(model, images[:1])[0].flatten(1).double().numpy()
    with torch.no_grad():
        logits = model(images).double().numpy()
    found = []
    for row, (image, label) in enumerate(zip(images.double().numpy(), labels.tolist(), strict=True)):
        others = [one for one in range(len(weights)) if one != (label if targets is None else targets[row])]
        duels = [[(one, label)] for one in others] if targets is None else [[(targets[row], one) for one in others]]
        sizes = []
        for duel in duels:
            slopes = np.stack([weights[winner] - weights[loser] for winner, loser in duel])
            gaps = np.array([logits[row, loser] - logits[row, winner] for winner, loser in duel])
            sizes.append(_solve(image, slopes, gaps, norm))
        found.append(min(sizes))
    return torch.tensor(found, dtype=images.dtype)


def _solve(image, slopes, gaps, norm):
    values, count = image.ravel(), image.size
    if norm == "l1":
        bounds = [(0, room) for room in (*(1 - values), *values)]
        solution = linprog(np.ones(2 * count), np.hstack([-slopes, slopes]), -gaps, bounds=bounds)
        return solution.fun if solution.success else np.inf
    if norm == "linf":
        within = np.hstack([np.vstack([np.eye(count), -np.eye(count)]), -np.ones((2 * count, 1))])
        rows = np.vstack([np.hstack([-slopes, np.zeros((len(gaps), 1))]), within])
        bounds = [*zip(-values, 1 - values, strict=True), (0, 1)]
        solution = linprog(np.eye(count + 1)[-1], rows, np.append(-gaps, np.zeros(2 * count)), bounds=bounds)
        return solution.fun if solution.success else np.inf
    if norm == "l2" and len(gaps) > 1:
        solution = minimize(
            lambda change: (change @ change, 2 * change),
            np.zeros(count),
            jac=True,
            method="SLSQP",
            bounds=Bounds(-values, 1 - values),
            constraints=LinearConstraint(slopes, gaps),
            tol=1e-10,
        )
        return np.sqrt(solution.fun)
    (slope,), (gap,) = slopes, gaps
    most = slope * ((slope > 0) - values)
    if most.sum() <= gap:
        return np.inf
    if norm == "l2":
        multiplier = brentq(lambda one: slope @ (np.clip(values + one * slope, 0, 1) - values) - gap, 0, 1e9)
        return np.linalg.norm(np.clip(values + multiplier * slope, 0, 1) - values)
    most = most.reshape(len(image), -1).sum(0) if norm == "pixels" else most
    return 1 + (np.sort(most)[::-1].cumsum() <= gap).sum()
