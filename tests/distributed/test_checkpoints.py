import pytest
import torch

from wcacl_fast.errors import InputError
from wcacl_fast.run.checkpoints import newest_sound_checkpoint, save_checkpoint


def save(folder, step):
    save_checkpoint(folder, step, {}, {"weights": {"bias": torch.ones(3)}})


def test_a_save_removes_what_a_killed_one_left_and_nothing_else(tmp_path):
    for name in (".step-7.safetensors.partial", ".tmpAb12Cd", ".nfs000a", "step-best.safetensors"):
        (tmp_path / name).touch()
    (tmp_path / ".ipynb_checkpoints").mkdir()
    for step in (8, 9, 10):
        save(tmp_path, step)
    kept = {".nfs000a", ".ipynb_checkpoints", *(f"step-{step}.safetensors" for step in (9, 10, "best"))}
    assert {path.name for path in tmp_path.iterdir()} == kept


def test_one_that_cannot_be_read_is_not_taken_for_damaged(tmp_path):
    save(tmp_path, 1)
    (tmp_path / "step-2.safetensors").symlink_to(tmp_path / "unmounted")
    with pytest.raises(InputError, match=r"step-2\.safetensors cannot be read"):
        newest_sound_checkpoint(tmp_path)
    assert (tmp_path / "step-2.safetensors").is_symlink()
