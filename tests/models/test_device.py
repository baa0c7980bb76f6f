"""How torch is set up in a process that runs a model."""

import os

import pytest
import torch

from orchestrator.models.device import (
    ALLOCATOR_VARIABLES,
    set_up_libraries,
    use_expandable_segments,
)


def test_cudnns_attention_is_turned_off():
    torch.backends.cuda.enable_cudnn_sdp(True)
    set_up_libraries()
    assert not torch.backends.cuda.cudnn_sdp_enabled()


@pytest.fixture
def settings(monkeypatch):
    """Each setting that torch's allocator accepts during the test."""
    given, accept = [], torch._C._accelerator_setAllocatorSettings
    for name in ALLOCATOR_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(
        torch._C, "_accelerator_setAllocatorSettings", lambda s: accept(s) or given.append(s)
    )
    yield given
    accept("expandable_segments:False")


def test_expandable_segments_are_turned_on_for_this_process_alone(settings):
    use_expandable_segments(torch.device("meta"))
    assert settings == ["expandable_segments:True"]
    assert not os.environ.keys() & ALLOCATOR_VARIABLES


def test_a_users_allocator_settings_are_kept(settings, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:128")
    use_expandable_segments(torch.device("meta"))
    assert not settings


def test_expandable_segments_are_turned_off_where_allocating_then_fails(settings, caplog):
    use_expandable_segments(torch.device("cuda", 99))
    assert settings[-1] == "expandable_segments:False"
    assert "expandable segments are turned off" in caplog.text
