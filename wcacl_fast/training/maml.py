"""Second-order MAML by finite differences, since neither our kernels nor ZeRO have a second derivative."""

from collections.abc import Callable, Sequence

from torch import Tensor

Vector = Sequence[Tensor]  # a tensor for each shard


def meta_gradient(
    weights: Vector,
    gradient: Callable[[int], Vector],
    norm: Callable[[Vector], float],
    steps: int,
    rate: float,
    radius: float,
) -> Vector:
    """The gradient, at `weights`, of the loss after so many steps of SGD. It leaves them as they were.

    `gradient(k)` returns new tensors: that of batch k at the weights as they are, always with the same
    dropout. Batch `steps` is the fresh one.
    """

    def go_to(point: Vector, direction: Vector = (), distance: float = 0.0) -> None:
        for shard, value in zip(weights, point, strict=True):
            shard.copy_(value)
        _add(weights, direction, distance)

    visited = []
    for k in range(steps):
        visited.append([shard.clone() for shard in weights])
        _add(weights, gradient(k), -rate)
    result = gradient(steps)
    for k in reversed(range(steps)):
        if not (size := norm(result)):
            break
        epsilon = radius / size
        go_to(visited[k], result, epsilon)
        difference = gradient(k)
        go_to(visited[k], result, -epsilon)
        _add(difference, gradient(k), -1.0)
        _add(result, difference, -rate / (2 * epsilon))  # the Hessian times the result so far
    go_to(visited[0])
    return result


def _add(vector: Vector, other: Vector, factor: float) -> None:
    for shard, added in zip(vector, other, strict=False):
        shard.add_(added, alpha=factor)
