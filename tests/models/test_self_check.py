"""A fast path is trusted only where it agrees with the plain one."""

import pytest
import torch

from orchestrator.models.self_check import outcomes, passes_self_check

PLAIN = [torch.arange(1.0, 9.0), torch.zeros(2)]


def missing_kernel():
    raise RuntimeError("no kernel image")


@pytest.mark.parametrize(
    ("fast", "reason"),
    [
        (lambda: [PLAIN[0] * 1.1, PLAIN[1]], "by 10.0%"),
        (lambda: [PLAIN[0], PLAIN[1] * torch.nan], "by nan%"),
        (lambda: [PLAIN[0][None], PLAIN[1]], "the shape (1, 8)"),
        (missing_kernel, "no kernel image"),
    ],
)
def test_a_path_that_differs_or_fails_is_turned_off(fast, reason, caplog):
    assert not passes_self_check("the shortcut", fast, lambda: PLAIN, torch.bfloat16)
    assert reason in outcomes.pop("the shortcut")
    assert "the shortcut is turned off" in caplog.text


def test_the_tolerance_follows_the_dtype():
    rounded = [PLAIN[0] * 1.005, PLAIN[1]]
    assert not passes_self_check("the shortcut", lambda: rounded, lambda: PLAIN, torch.float32)
    assert passes_self_check("the shortcut", lambda: rounded, lambda: PLAIN, torch.bfloat16)
    assert outcomes.pop("the shortcut") is None
