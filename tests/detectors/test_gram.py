import pytest
import torch

from gramsld_ray.detectors.gram import EPSILON, compute_gram_loss, compute_gram_matrix, compute_total_loss

MAP = torch.tensor([[[[1.0, 2], [3, 4]], [[0, 1], [1, 0]]]])


def test_compute_gram_matrix_multiplies_the_channels_of_a_map():
    # 1 + 4 + 9 + 16, 2 + 3, and 1 + 1.
    assert compute_gram_matrix(MAP).tolist() == [[[30, 5], [5, 2]]]


def test_compute_gram_matrix_multiplies_the_elements_of_a_vector():
    assert compute_gram_matrix(torch.tensor([[2.0, -3]])).tolist() == [[[4, -6], [-6, 9]]]


def test_compute_gram_loss_computes_eq_4():
    # G1 = [[1, 2], [2, 4]] and G2 = [[4, 0], [0, 0]], so the MSE is (9 + 4 + 4 + 16) / 4.
    loss = compute_gram_loss(torch.tensor([[1.0, 2]]), torch.tensor([[2.0, 0]]), normalise=False)
    assert loss.item() == pytest.approx(1 / (8.25 + EPSILON))


def test_compute_total_loss_weights_only_the_gram_loss():
    losses = {"class1": 1.0, "box1": 2.0, "class2": 3.0, "box2": 4.0, "gram": 6.0}
    assert compute_total_loss({name: torch.tensor(value) for name, value in losses.items()}, alpha=0.5).item() == 13


def test_compute_gram_loss_is_finite_for_equal_features():
    assert compute_gram_loss(MAP, MAP, normalise=False).item() == pytest.approx(1 / EPSILON)


@pytest.mark.parametrize("shape", [(2, 4, 5, 5), (2, 4)])
def test_compute_gram_loss_is_scale_invariant_only_if_normalised(shape):
    first, second = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
    assert compute_gram_loss(first, 10 * second, False) < compute_gram_loss(first, second, False) / 100
    assert compute_gram_loss(first, 10 * second, True).item() == pytest.approx(
        compute_gram_loss(first, second, True).item(), rel=1e-4
    )


def test_compute_gram_matrix_is_float32_under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        assert compute_gram_matrix(torch.tensor([[257.0]])).item() == 66049
