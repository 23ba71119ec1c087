"""The two published networks are as their papers give them."""

import numpy as np
import pytest
import torch

from couchside.quality.published import occlusion_map, slice_network
from couchside.refinement.layers import Conv3d, low_precision
from couchside.refinement.published import ORGANS, PublishedUNet, margin_mm, slab
from couchside.training import published


def output_shapes(network, blocks, x):
    shapes = []
    for block in blocks:
        block.register_forward_hook(lambda _, __, out: shapes.append(tuple(out.shape[1:])))
    network(x)
    return shapes


def test_the_unet_has_the_papers_shapes_and_size(monkeypatch):
    monkeypatch.setattr("couchside.refinement.published.low_precision", lambda _: torch.no_grad())
    with torch.device("meta"):
        network = PublishedUNet()
        blocks = [*network.down, network.bottom, *network.up, network.head]
        shapes = output_shapes(network, blocks, torch.zeros(1, 8, 64, 128, 128))
    down = [(32, 64, 128, 128), (64, 32, 64, 64), (128, 16, 32, 32), (256, 8, 16, 16)]
    assert shapes == [*down, (512, 4, 8, 8), *down[::-1], (8, 64, 128, 128)]
    assert round(sum(p.numel() for p in network.parameters()) / 1e6, 1) == 22.6
    assert len(ORGANS) == 7


def test_its_grid_is_the_top_of_the_scan(plan):
    grid, scan = slab(plan.scan), plan.scan.field_of_view.grid
    assert grid.shape == (64, 128, 128)
    np.testing.assert_allclose(grid.spacing_mm, [2.04, 2.04, 1.99])
    assert grid.bounds[1][2] + 1.99 / 2 == pytest.approx(scan.bounds[1][2] + scan.spacing_mm[2] / 2)


def test_its_rate_falls_after_50_and_80_epochs():
    rates = [published.published_rate(epoch) for epoch in (1, 50, 51, 80, 81, 100)]
    assert rates == pytest.approx([1e-3, 1e-3, 1e-4, 1e-4, 1e-5, 1e-5])


def test_the_highest_channel_wins():
    logits = torch.randn(4, 5, 6, 7, generator=torch.Generator().manual_seed(0))
    for channel in range(4):
        assert torch.equal(margin_mm(logits, channel) < 0, logits.argmax(0) == channel)


def two_cubes(second=True):
    labels = torch.zeros(16, 16, 32, dtype=torch.uint8)
    labels[4:12, 4:12, 4:12], labels[4:12, 4:12, 20:28] = 1, 2 * second
    masks = torch.stack([labels == 1, labels == 2])
    return {
        "cbct": torch.zeros(1, *labels.shape).half(),
        "rigid": masks,
        "labels": labels,
        "present": torch.tensor([True, second]),
    }


def test_soft_dice_leaves_out_an_organ_that_the_patient_lacks():
    example = two_cubes(second=False)
    logits = 50.0 * torch.stack([example["labels"] == 0, example["labels"] == 1, torch.zeros(16, 16, 32)])
    assert published.soft_dice_loss(logits, example) == pytest.approx(0, abs=1e-6)
    logits[0, :8] = 99  # half of the first organ is missed
    assert published.soft_dice_loss(logits, example) == pytest.approx(1 / 3, abs=1e-6)
    assert published.unet_logits(PublishedUNet(2, 2).eval(), example, "rigid")[2].isneginf().all()


def test_training_learns_and_keeps_the_best_epoch(tmp_path, monkeypatch):
    torch.manual_seed(0)
    network, real, verdicts = PublishedUNet(2, 4), published.soft_dice_loss, iter([0.5] * 8 + [0.2, 0.3])
    losses, heads = [], []

    def loss(logits, example):
        if network.training:
            losses.append(real(logits, example))
            return losses[-1]
        heads.append(network.head.weight.clone())
        return torch.tensor(next(verdicts))

    monkeypatch.setattr(published, "soft_dice_loss", loss)
    published.train_unet(network, "rigid", [two_cubes()], [two_cubes()], 10, tmp_path / "net-1.safetensors")
    assert losses[-1] < losses[0]
    assert torch.equal(network.head.weight, heads[-2]) and not torch.equal(heads[-2], heads[-1])


def test_the_slice_network_has_the_papers_shapes():
    with torch.device("meta"):
        network = slice_network()
        shapes = output_shapes(network, network, torch.zeros(2, 4, 512, 512))
    assert shapes == [(32, 255, 255), (64, 126, 126), (128, 124, 124), (32,), (1,)]


def test_an_occlusion_map_finds_what_a_network_looks_at():
    found = occlusion_map(lambda batch: batch[:, 0, 9, 22, None], torch.ones(4, 32, 32))
    assert found.nonzero().tolist() == [[2, 5]] and found[2, 5] == -2


def test_our_convolution_is_torchs():
    layer, x = Conv3d(3, 4, 3, 2, 1), torch.randn(1, 3, 9, 8, 7)
    torch.testing.assert_close(layer(x), torch.nn.Conv3d.forward(layer, x))


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("shape", [(2, 2, 4), (1, 4, 4), (4, 2, 7), (4, 4, 4)])
def test_a_thin_volumes_gradient_does_not_depend_on_what_lay_in_memory(shape, stride):
    torch.manual_seed(0)
    layer = Conv3d(16, 16, 3, stride, 1, bias=False)
    x = torch.randn(1, 16, *shape).contiguous(memory_format=torch.channels_last_3d)
    (exact,) = torch.autograd.grad(layer(x).square().sum(), layer.weight)
    for _ in range(3):
        with low_precision(x.device):
            loss = layer(x).float().square().sum()
        [torch.full((4**n,), torch.nan, dtype=torch.bfloat16) for n in range(3, 9) for _ in range(6)]
        (found,) = torch.autograd.grad(loss, layer.weight)
        torch.testing.assert_close(found, exact, rtol=0, atol=0.05 * float(exact.abs().max()))
