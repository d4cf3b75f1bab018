"""The SOAP optimiser against pytorch-optimizer's implementation."""

import pytest
import torch

from ccnn.training.mlp import MLP
from ccnn.training.soap import REFRESH_INTERVAL, SOAP_BETAS, Soap

STEP_COUNT = 300
LEARNING_RATE = 0.03


def compute_final_loss(optimiser_name, seed):
    """Train a perceptron on nearly collinear inputs, and return its mean squared error."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(256, 10, generator=generator).cumsum(1).cumsum(1) / 10
    y = (x.diff(n=2, dim=1) @ torch.randn(8, 2, generator=generator)).tanh()
    mlp = MLP.from_sizes([10, 16, 2], False, generator).requires_grad_()
    if optimiser_name == "peer":
        peer = pytest.importorskip("pytorch_optimizer").SOAP(
            mlp.parameters(),
            betas=SOAP_BETAS,
            weight_decay=0,
            precondition_frequency=REFRESH_INTERVAL,
        )
    else:
        optimiser = Soap(mlp, rotate=optimiser_name == "soap")
    for step in range(STEP_COUNT):
        loss = (mlp(x) - y).square().mean()
        loss.backward()
        rate = LEARNING_RATE * (1 - step / STEP_COUNT)
        if optimiser_name == "peer":
            peer.param_groups[0]["lr"] = rate
            peer.step()
            peer.zero_grad()
        else:
            optimiser.prepare_step(rate)
            optimiser.apply_gradients()
    return loss.item()


@pytest.mark.parametrize("seed", range(2))
def test_soap_converges_as_far_as_its_peer_on_an_ill_conditioned_loss(seed):
    expected = compute_final_loss("peer", seed)
    assert compute_final_loss("soap", seed) < 2 * expected
    assert compute_final_loss("adam", seed) > 3 * expected  # without the rotation, the bound fails
