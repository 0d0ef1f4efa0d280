"""Mixture kernels against torch's MixtureSameFamily, and the cost of importing."""

import subprocess
import sys

import pyro.distributions as dist
import torch
from timing import race, row, table

import pyro_urcd as urcd


def ours(logits, loc, scale):
    return urcd.GaussianMixture(logits, loc, scale, event_dim=1)


def peer(logits, loc, scale):
    return dist.MixtureSameFamily(
        dist.Categorical(logits=logits), dist.Normal(loc, scale).to_event(1)
    )


def parameters(batch, size, dim, shared):
    shape = (size, dim) if shared else (batch, size, dim)
    tensors = torch.randn(batch, size), torch.randn(shape), torch.rand(shape) + 0.5
    return [tensor.requires_grad_() for tensor in tensors]


def log_prob_case(shape, shared, target):
    tensors, value = parameters(*shape, shared), torch.randn(shape[0], shape[2])

    def step(build, tensors=tensors, value=value):
        scores = build(*tensors).log_prob(value)
        return scores, *torch.autograd.grad(scores.sum(), tensors)

    exact = step(peer, [tensor.double() for tensor in tensors], value.double())
    error = max(
        ((a - b).abs().max() / b.abs().max()).item() for a, b in zip(step(ours), exact, strict=True)
    )
    own, other = race(lambda: step(ours), lambda: step(peer))
    row(
        "shared" if shared else "per input",
        shape,
        own * 1e3,
        other * 1e3,
        other / own,
        target,
        error,
    )


def sampling_case(dim):
    tensors = [tensor.detach() for tensor in parameters(1000, 64, dim, shared=False)]
    own, other = race(lambda: ours(*tensors).sample((200,)), lambda: peer(*tensors).sample((200,)))
    row(dim, own * 1e3, other * 1e3, other / own, 30)


def import_cost():
    code = "import pyro, time; t = time.time(); import pyro_urcd; print(time.time() - t)"
    return sorted(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(3))[1]


if __name__ == "__main__":
    torch.manual_seed(0)
    table("Components", "(batch, N, D)", "Ours, ms", "Peer, ms", "Speed-up", "Target", "Error")
    log_prob_case((4096, 64, 8), True, 10)
    for shape in [(256, 10, 2), (1024, 32, 4), (4096, 64, 8)]:
        log_prob_case(shape, False, 2.5)
    table("D", "Ours, ms", "Peer, ms", "Speed-up", "Target")
    for dim in (1, 4, 8):
        sampling_case(dim)
    print(f"\nimport pyro_urcd adds {import_cost():.3f} s to import pyro (target 0.2)")
