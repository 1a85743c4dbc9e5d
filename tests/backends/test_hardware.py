import pytest
import torch

from misstep.backends.hardware import choose_hardware
from misstep.config.schema import Runtime
from misstep.core.errors import UserError


@pytest.mark.parametrize(
    ("gpu", "native_bf16", "chosen"),
    [
        (False, False, "cpu, float32"),
        (False, True, "cpu, bfloat16"),
        (True, False, "cuda, float32"),
        (True, True, "cuda, bfloat16"),
    ],
)
def test_bf16_is_chosen_only_where_the_hardware_has_it(monkeypatch, gpu, native_bf16, chosen):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: int(gpu))
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: native_bf16)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native_bf16 and not gpu})
    assert str(choose_hardware(Runtime())) == chosen
    assert str(choose_hardware(Runtime(), width=576)) == (chosen if gpu else "cpu, float32")


def test_asking_for_a_missing_gpu_is_an_error(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UserError, match="sees no GPU"):
        choose_hardware(Runtime(device="cuda"))


def test_more_processes_than_gpus_is_an_error(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    with pytest.raises(UserError, match="Lower `num_processes` to 2"):
        choose_hardware(Runtime())
