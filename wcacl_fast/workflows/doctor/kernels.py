"""Every fast path against its reference: op by op where an op has examples, and in whole networks."""

import importlib
import pkgutil
from pathlib import Path

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from wcacl_fast import ops
from wcacl_fast.batching.packing import Wanted, pack
from wcacl_fast.hardware import DTYPES, Machine, floats_of
from wcacl_fast.model.precision import INTEGER_PRODUCTS
from wcacl_fast.ops import dispatch, mode, native
from wcacl_fast.workflows.doctor.check import WAY_OUT, Finding
from wcacl_fast.workflows.doctor.site import Site
from wcacl_fast.workflows.doctor.specimens import LENGTHS, families, network_from, random_items, write_encoder

_TOLERANCES = {"fp32": 1e-3, "bf16": 0.1, "fp16": 0.02}  # of a tensor's norm
_INTEGER_TOLERANCE = 0.015  # a tie that rounds the other way is a whole unit
_NEGLIGIBLE = 0.01  # of the largest norm: some gradients, such as the keys' bias's, are nothing but rounding


def kernels(site: Site) -> str:
    if mode.kernels() == mode.REFERENCE:
        return "WCACL_KERNELS=reference, so no fast path runs."
    device, precision = site.ranks.device, site.train.precision
    paths = _check_paths(device, DTYPES[precision])
    for integers in INTEGER_PRODUCTS if device.type == "cpu" else ["int8"]:
        if not Machine.of(device).emulates(integers):
            _check_products(integers, device, DTYPES[floats_of(integers, device)])
            paths.append(f"{integers} products")
    # Rounding to 16 bits hides a fault of a few percent. A CPU's kernels are the same code in fp32.
    if precision != "fp32" and not dispatch.takes_gpu_paths(device):
        for family in families():
            _check_family(site, family, "fp32")
    worst = max(_check_family(site, family, precision) for family in families())
    compiled = ", with their layers compiled" * dispatch.takes_gpu_paths(device)
    detail = (
        f"These match their references: {', '.join(paths)}. So do the losses and gradients of "
        f"{', '.join(families())} in {precision}{compiled}, to a relative error of {worst:.1g}."
    )
    if device.type == "cuda" and not native.has_cuda():
        detail += " This build has no CUDA kernels of its own: for those, install it again with nvcc on PATH."
    return detail


def _check_paths(device: torch.device, dtype: torch.dtype) -> list[str]:
    """The names of those that run here and pass. One that fails is among `dispatch.failures()`."""
    for module in pkgutil.walk_packages(ops.__path__, f"{ops.__name__}."):
        importlib.import_module(module.name)
    like = torch.empty(0, device=device, dtype=dtype)
    return sorted(
        path.name
        for path in dispatch.fast_paths()
        if not path.on_demand
        and (_passes_on_cpu(path) if like.is_cpu and path.needs_nvcc else path.pick(like) is path.fast)
    )


def _passes_on_cpu(path: dispatch.FastPath) -> bool:
    """Our own kernels have a loop for the CPU too, which a run trusts. It is never given fp16."""

    def check() -> None:
        torch.manual_seed(0)
        for arguments in path.examples(torch.randn):
            if not any(isinstance(x, Tensor) and x.dtype == torch.float16 for x in tree_leaves(arguments)):
                dispatch.assert_same_effects(path.fast, path.reference, arguments)

    return dispatch.trusted(path.name, torch.device("cpu"), check)


def _check_products(integers: str, device: torch.device, dtype: torch.dtype) -> None:
    torch.manual_seed(0)
    x, weight, grad = (torch.randn(shape).to(device, dtype) for shape in ((97, 200), (130, 200), (97, 130)))

    def products() -> list[Tensor]:
        out = INTEGER_PRODUCTS[integers](x.requires_grad_(), weight.requires_grad_())
        return [each.float() for each in (out.detach(), *torch.autograd.grad(out, (x, weight), grad))]

    actual = products()
    with mode.using_kernels(mode.REFERENCE):
        errors = [
            (ours - theirs).norm() / theirs.norm() for ours, theirs in zip(actual, products(), strict=True)
        ]
    if not (error := float(torch.stack(errors).max())) <= _INTEGER_TOLERANCE:
        raise Finding(f"The fast {integers} products are {error:.1%} off those of plain PyTorch. {WAY_OUT}")


def _check_family(site: Site, family: str, precision: str) -> float:
    """The largest relative error. On a GPU's path, attention draws other masks than its reference."""
    same_masks = not dispatch.takes_gpu_paths(site.ranks.device)
    encoder = write_encoder(site.folder, family, families()[family], drops_attention=same_masks)
    actual = _computed(site, encoder, precision)
    with mode.using_kernels(mode.REFERENCE):
        expected = _computed(site, encoder, precision)
    errors = {}
    for ours, theirs in zip(actual, expected, strict=True):
        floor = _NEGLIGIBLE * max(float(value.norm()) for value in theirs.values())
        for name, value in theirs.items():
            errors[name] = error = float((ours[name] - value).norm()) / max(float(value.norm()), floor)
            if not error <= _TOLERANCES[precision]:
                raise Finding(
                    f"The fast kernels are wrong in a {family} encoder in {precision}: {name} is "
                    f"{error:.1%} off that of plain PyTorch. {WAY_OUT}"
                )
    return max(errors.values())


def _computed(site: Site, encoder: Path, precision: str) -> list[dict[str, Tensor]]:
    """Losses and gradients, for first tokens alone and for every token."""
    device, results = site.ranks.device, []
    network = network_from(encoder).to(device, DTYPES[precision])
    for every_token, tokens in ((False, "first tokens"), (True, "all tokens")):
        items = random_items(LENGTHS, every_token, seed=0, weight=1.0)
        batch = pack(items, wanted=Wanted(every_token)).to(device)
        with torch.no_grad():
            [scored] = network(batch)
        [trained] = network(batch, torch.tensor(1, device=device))
        network.zero_grad()
        trained.sum().backward()
        losses = {f"the scoring loss on {tokens}": scored, f"the training loss on {tokens}": trained.detach()}
        gradients = {
            f"the gradient of {name} on {tokens}": parameter.grad.float()
            for name, parameter in network.named_parameters()
            if parameter.grad is not None
        }
        results += [losses, gradients]
    return results
