"""`signature(prefixes=True)` equals one signature for each prefix of the path."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import ccnn


@given(st.sampled_from([(), (3,), (2, 2)]), st.integers(1, 7), st.integers(1, 3), st.integers(1, 4))
def test_prefix_signatures_match_separate_calls(batch, point_count, channel_count, depth):
    generator = torch.Generator().manual_seed(0)
    path = torch.randn(*batch, point_count, channel_count, generator=generator).double()
    expected = [ccnn.signature(path[..., : k + 1, :], depth) for k in range(point_count)]
    assert_close(ccnn.signature(path, depth, prefixes=True), torch.stack(expected, -2))


def test_prefix_signature_gradients_match_finite_differences():
    path = torch.randn(2, 4, 2, generator=torch.Generator().manual_seed(0)).double()
    assert torch.autograd.gradcheck(
        lambda x: ccnn.signature(x, 3, prefixes=True), path.requires_grad_()
    )


def test_prefix_signatures_reject_other_engines_and_oversized_results():
    with pytest.raises(ValueError, match='needs `engine="torch"`'):
        ccnn.signature(torch.zeros(4, 2), 2, engine="pysiglib", prefixes=True)
    with pytest.raises(MemoryError):
        ccnn.signature(torch.zeros(100, 10_000, 10), 6, prefixes=True)
