"""`wcacl doctor` passes where all is well, and names each fault that is planted."""

import json
import os
import re
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from tests.distributed.forked import Job, as_torchrun
from tests.distributed.launched import PATIENCE, ROOT, environment, launcher, process_tree
from wcacl_fast.hardware import Machine
from wcacl_fast.model.encoders import PACKED
from wcacl_fast.ops import compiled, gelu, int8, int16, mode, reptile
from wcacl_fast.training.backends.deepspeed import order
from wcacl_fast.training.ranks import Ranks
from wcacl_fast.workflows.doctor import installation, kernels, specimens, speed, zero
from wcacl_fast.workflows.doctor.check import Check, Finding, verdict_of_all
from wcacl_fast.workflows.doctor.site import site_of

CHECKS = ["versions", "wheel", "ranks", "variables", "kernels", "graphs", "zero", "speed"]


def examined(folder, variables, *flags, prepare=None):
    """Each rank's status, and the first one's checks by name."""
    with Job(folder, ["doctor", "--json", *flags], variables, prepare) as job:
        statuses, outputs = job.statuses(), job.outputs()
    report = re.search(r"^\{$.*^\}$", outputs[0], re.DOTALL | re.MULTILINE)
    assert report and "Traceback" not in "".join(outputs), outputs
    checks = json.loads(report[0])["checks"]
    assert all(list(check) == ["name", "ok", "detail"] for check in checks)
    return SimpleNamespace(
        statuses=statuses,
        outputs=outputs,
        details={check["name"]: check["detail"] for check in checks},
        failed={check["name"]: check["detail"] for check in checks if not check["ok"]},
    )


def assert_healthy(found, ranks):
    assert (found.failed, found.statuses, list(found.details)) == ({}, [0] * ranks, CHECKS)
    assert re.match(rf"[\d,]+ tokens/s: .* on {ranks} rank", found.details["speed"])


def test_one_rank(tmp_path):
    found = examined(tmp_path, [{}])
    assert_healthy(found, ranks=1)
    assert f"torch {torch.__version__}" in found.details["versions"]
    assert "6 steps at stage 2" in found.details["zero"]


def test_some_checks_alone(tmp_path):
    assert list(examined(tmp_path, [{}], "--only", "ranks", "wheel").details) == ["wheel", "ranks"]
    with Job(tmp_path, ["doctor", "--only", "kernel"]) as job:
        assert job.statuses() == [2] and "Did you mean 'kernels'?" in job.outputs()[0]


def shorten_the_steps(_rank):
    """Most CPUs only emulate bf16."""
    speed.TOKENS_A_PASS = {"cpu": 256, "cuda": 256}


def test_two_ranks_with_the_users_configuration(tmp_path, ds_config):
    config = ds_config(3, bf16={"enabled": True}, optimizer={"type": "AdamW"}, train_batch_size=64)
    found = examined(tmp_path, as_torchrun(2), "--ds_config", config, prepare=shorten_the_steps)
    assert_healthy(found, ranks=2)
    assert re.search("stage 3.* in fp32, .* in bf16", found.details["zero"])
    assert found.outputs[1] == ""


@pytest.mark.gpu
def test_the_gpus_under_the_launcher():
    command = [*launcher(min(torch.cuda.device_count(), 2), gpu=True), "--module", "wcacl_fast", "doctor"]
    with process_tree(command, env=environment(gpu=True), cwd=ROOT) as process:
        assert process.wait(3 * PATIENCE) == 0


def uninstall_deepspeed(_rank):
    sys.modules["deepspeed"] = None


def test_without_deepspeed_as_text(tmp_path):
    with Job(tmp_path, ["doctor"], prepare=uninstall_deepspeed) as job:
        assert job.statuses() == [0], job.outputs()
    assert re.findall(r"^ok +(\w+) ", job.outputs()[0], re.MULTILINE) == CHECKS
    assert "ZeRO was not checked, since DeepSpeed is not installed" in job.outputs()[0]


def break_deepspeed(_rank):
    def fail():
        raise OSError("libaio.so is missing")

    sys.modules[site_of.__module__].import_deepspeed = fail


def test_a_deepspeed_that_cannot_be_imported_is_a_failed_check(tmp_path):
    with Job(tmp_path, ["doctor"], prepare=break_deepspeed) as job:
        assert job.statuses() == [1], job.outputs()
    assert re.search(
        r"^FAILED +zero .*libaio.so is missing.*Install it again", job.outputs()[0], re.MULTILINE
    )


def test_a_ds_config_that_is_missing_is_bad_input(tmp_path):
    with Job(tmp_path, ["doctor", "--ds_config", tmp_path / "none.json"]) as job:
        assert job.statuses() == [2]
    assert "none.json: No such file" in job.outputs()[0]


def spoil_gelu(patch=setattr):
    """Its gradient alone, by 2%."""
    real = gelu._BiasGelu.backward

    def backward(ctx, grad):
        return real(ctx, grad * 1.02)

    patch(gelu._BiasGelu, "backward", staticmethod(backward))


def set_the_second_rank_apart(rank):
    if rank == 1:
        spoil_gelu()
        real = installation._packages
        installation._packages = lambda: ["wcacl-fast 0.0.1", *real()[1:]]


def test_a_node_that_differs_is_named(tmp_path):
    first, second = as_torchrun(2)
    variables = [first | {"HF_HOME": str(tmp_path)}, second | {"HF_HOME": ""}]
    found = examined(tmp_path, variables, prepare=set_the_second_rank_apart)
    assert found.statuses == [1, 1]
    assert list(found.failed) == ["versions", "variables", "kernels", "zero"]
    assert found.failed["versions"].startswith("On rank 1: wcacl-fast 0.0.1, but rank 0 has")
    assert re.search("HF_HOME .* not set on rank 1.*deepspeed_env", found.failed["variables"])
    assert re.match("On rank 1: .*the gradient of .*WCACL_KERNELS=reference", found.failed["kernels"])


@pytest.mark.parametrize(
    ("present", "words"),
    [(0, r"rank 1 did not arrive at 127.0.0.1:\d+ within 2 s"), (1, "cannot meet .*rank 0 is running")],
)
def test_a_rank_that_cannot_be_reached(tmp_path, present, words):
    found = examined(tmp_path, [as_torchrun(2)[present]], "--wait", 2)
    assert found.statuses == [1] and list(found.details) == ["versions", "ranks"]
    assert re.search(words, found.failed["ranks"])


def lose_the_second_rank(rank):
    """Just before DeepSpeed makes groups of its own."""
    if rank == 1:
        zero.write_encoder = lambda *_: os._exit(9)


def test_a_rank_that_is_lost_on_the_way(tmp_path):
    found = examined(tmp_path, as_torchrun(2), prepare=lose_the_second_rank)
    assert found.statuses == [1, 9]
    assert "lost contact with another rank" in found.failed["zero"]


def reorder_gradients(guarded, rank):
    """On the second rank, each module's gradients arrive the other way round."""
    if rank == 1:
        hold = order.FixedOrder._hold
        order.FixedOrder._hold = lambda self, parameters, *rest: hold(self, parameters[::-1], *rest)
    if not guarded:
        order.OrderGuard._require = lambda *_, **__: None
        zero._SMALL_PIECES.clear()  # buckets of unequal sizes would crash gloo; one for all is silently wrong


@pytest.mark.parametrize(("guarded", "words"), [(True, "arrive in another order"), (False, "a wrong model")])
def test_a_reordered_gradient(tmp_path, ds_config, guarded, words):
    layered = ds_config(2, zero={"reduce_bucket_size": 10**6}, optimizer={"type": "Adagrad"})
    found = examined(
        tmp_path, as_torchrun(2), "--ds_config", layered, prepare=partial(reorder_gradients, guarded)
    )
    assert found.statuses == [1, 1] and list(found.failed) == ["zero"]
    assert words in found.failed["zero"] and "WCACL_KERNELS=reference" in found.failed["zero"]


@pytest.fixture
def site(tmp_path):
    return site_of(Ranks(torch.device("cpu")), None, tmp_path)


def kernel_verdict(site):
    return verdict_of_all(Check("kernels", kernels.kernels), site)


def test_every_packed_architecture_is_checked(site):
    built = {
        type(specimens.network_from(specimens.write_encoder(site.folder, *family)).encoder)
        for family in specimens.families().items()
    }
    assert built == set(PACKED.values())


def test_a_wrong_kernel_outside_the_encoder(site, monkeypatch):
    monkeypatch.setattr(reptile._FUSED, "fast", lambda *_: None)
    with pytest.warns(RuntimeWarning):
        verdict = kernel_verdict(site)
    assert not verdict.ok and re.search("fast Reptile failed .*WCACL_KERNELS=reference", verdict.detail)


def test_a_wrong_int8_product(site, monkeypatch):
    if Machine.of(site.ranks.device).emulates("int8"):
        pytest.skip("this CPU has no use for int8")
    multiply = int8.cpu.multiply
    monkeypatch.setattr(int8.cpu, "multiply", lambda *factors: multiply(*factors).mul_(1.02))
    verdict = kernel_verdict(site)
    assert not verdict.ok and "int8 products are 2." in verdict.detail


def test_a_wrong_int16_product(site, monkeypatch):
    if Machine.of(site.ranks.device).emulates("int16"):
        pytest.skip("this CPU has no use for int16")
    multiply = int16._run_kernel
    monkeypatch.setattr(int16, "_run_kernel", lambda a, *rest: multiply(1.03 * a, *rest))
    verdict = kernel_verdict(site)
    assert not verdict.ok and "int16 products are 3.0%" in verdict.detail


def test_every_compiled_op_is_reached_and_fails_if_it_falls_back(site, monkeypatch):
    def broken(graph, inputs):
        raise OSError("no compiler")

    monkeypatch.setattr(compiled, "inductor", broken)
    ours = [op for op in compiled.REGISTERED.values() if op.reference.__module__.startswith("wcacl_fast")]
    for op in ours:
        monkeypatch.setattr(op, "_trusted", {})
    torch.compiler.reset()
    with mode.using_kernels("compiled"), pytest.warns(RuntimeWarning):
        verdict = kernel_verdict(site)
    assert not verdict.ok and "no compiler" in verdict.detail and "WCACL_KERNELS=reference" in verdict.detail
    named = set(re.findall("The fast (.+?) failed", verdict.detail))
    assert named >= {op.name for op in ours} >= {"layer", "LayerNorm", "GeGLU"}, (
        "no small encoder reaches some op"
    )


def test_the_way_out_passes(site, monkeypatch):
    spoil_gelu(monkeypatch.setattr)
    assert not kernel_verdict(site).ok
    with mode.using_kernels("reference"):
        assert kernel_verdict(site).ok


@pytest.mark.parametrize(("cuda", "words"), [(None, "built without CUDA"), ("13.0", "update the driver")])
def test_a_gpu_that_pytorch_does_not_see(site, tmp_path, monkeypatch, cuda, words):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(installation, "_DEVICE_FILES", tmp_path)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.delenv("DS_ACCELERATOR", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "on the CPU" in installation.wheel(site)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    with pytest.raises(Finding, match=words):
        installation.wheel(site)


def test_a_v100_is_told_its_wheel(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla V100")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90", "compute_120"])
    on_a_v100 = SimpleNamespace(ranks=Ranks(torch.device("cuda", 0)))
    verdict = verdict_of_all(Check("wheel", installation.wheel), on_a_v100)
    assert not verdict.ok and re.search("no code for the Tesla V100.*cu126", verdict.detail)
