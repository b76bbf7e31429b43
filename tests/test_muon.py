import pytest
import torch

import muon
from muon import Muon, orthogonalize


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def first_step(grad, **options):
    p = torch.nn.Parameter(torch.zeros_like(grad))
    p.grad = grad.clone()
    optimizer = Muon([p], lr=1.0, split={p: options["split"]} if options else None)
    optimizer.step()
    return p, optimizer


@pytest.mark.parametrize("bfloat16", [False, True])
@pytest.mark.parametrize("shape", [(16, 48), (48, 16), (24, 32)])
@pytest.mark.parametrize("form", [orthogonalize, lambda g: muon.orthogonalize_each([g.T, g, 2 * g], False)[1]])
def test_against_an_svd(form, shape, bfloat16, monkeypatch):
    monkeypatch.setattr(muon, "has_bfloat16", lambda device: bfloat16)
    u, _, vt = torch.linalg.svd(randn(*shape), full_matrices=False)
    g = u * torch.logspace(0, -1.3, min(shape)) @ vt
    inner = u.T @ form(g) @ vt.T  # diagonal, if the directions were kept
    assert inner.diag().min() > 0.65 and inner.diag().max() < 1.35
    assert (inner - inner.diag().diag()).abs().max() < (0.12 if bfloat16 else 1e-3)


@pytest.mark.parametrize("scale", [0, 1e-8, 1e4])
def test_any_scale_of_gradient_gives_the_same_step_and_is_not_overwritten(scale):
    grad = randn(8, 24) * scale
    p, optimizer = first_step(grad)
    torch.testing.assert_close(p, first_step(randn(8, 24))[0] * bool(scale), atol=0.03, rtol=0)
    assert torch.equal(p.grad, grad)
    torch.testing.assert_close(optimizer.state[p]["momentum"], grad * (1 - optimizer.defaults["momentum"]))


@pytest.mark.parametrize(("split", "sizes"), [(3, [8, 8, 8]), ((16, 4, 4), [16, 4, 4])])
def test_split_equals_separate_matrices(split, sizes):
    grad = randn(24, 16)
    apart = torch.cat([first_step(block)[0] for block in grad.split(sizes)])
    torch.testing.assert_close(first_step(grad, split=split)[0], apart, atol=0.02, rtol=0)
    assert not torch.allclose(first_step(grad)[0], apart, atol=0.05)


def test_nesterov_momentum_and_weight_decay_against_the_formula(monkeypatch):
    monkeypatch.setattr(muon, "has_bfloat16", lambda device: False)
    ps = [torch.nn.Parameter(randn(*shape, seed=i)) for i, shape in enumerate([(16, 4), (16, 4), (4, 16)])]
    expected, velocity = [p.detach().clone() for p in ps], [0, 0, 0]
    optimizer = Muon(ps, lr=0.1, momentum=0.9, weight_decay=0.5)
    for step in range(3):
        for i, p in enumerate(ps):
            p.grad = randn(*p.shape, seed=10 + 3 * step + i)
            velocity[i] = 0.9 * velocity[i] + p.grad
            expected[i] = 0.95 * expected[i] - [0.2, 0.2, 0.1][i] * orthogonalize(p.grad + 0.9 * velocity[i])
        optimizer.step()
    torch.testing.assert_close([p.detach() for p in ps], expected, atol=1e-4, rtol=0)


def test_a_stack_of_matrices_equals_separate_ones():
    grad = randn(3, 16, 8) * torch.tensor([1, 10, 100]).view(3, 1, 1)
    apart = torch.stack([first_step(matrix)[0] for matrix in grad])
    torch.testing.assert_close(first_step(grad)[0], apart, atol=0.02, rtol=0)


def test_combined_optimizers_step_as_each_does_alone():
    ours, theirs = ([torch.nn.Parameter(randn(4, 6)), torch.nn.Parameter(randn(7))] for _ in range(2))
    combined = muon.Combined(Muon(ours[:1]), torch.optim.AdamW(ours[1:]))
    for group in combined.param_groups:
        group["lr"] = 0.1
    apart = [Muon(theirs[:1], lr=0.1), torch.optim.AdamW(theirs[1:], lr=0.1)]
    for step in range(3):
        for p in ours + theirs:
            p.grad = randn(*p.shape, seed=step)
        for optimizer in (combined, *apart):
            optimizer.step()
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
    assert len(combined.state) == 2


def test_what_muon_cannot_take_is_refused():
    with pytest.raises(ValueError, match="matrices only"):
        Muon([torch.nn.Parameter(torch.zeros(3))])
    with pytest.raises(ValueError, match="cannot split"):
        first_step(randn(8, 4), split=3)
