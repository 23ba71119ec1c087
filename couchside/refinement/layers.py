"""What makes 3D convolutions quick on each device."""

import torch
from torch import Tensor, nn

_MIN_BFLOAT_SIDE = 4


def low_precision(device: torch.device) -> torch.autocast:
    """Compute in bfloat16 where the hardware has it. Emulated, it is many times slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.autocast(device.type, torch.bfloat16, enabled=native)


class Conv3d(nn.Conv3d):
    """Steers around two faults of torch's on a CPU."""

    def forward(self, input: Tensor) -> Tensor:
        if not input.is_cpu or not torch.backends.mkldnn.is_available():
            return super().forward(input)
        if not torch.is_autocast_enabled("cpu"):
            # For one small float32 volume, torch passes over oneDNN for a kernel that is five times slower.
            assert isinstance(self.padding, tuple)
            settings = self.padding, self.stride, self.dilation, self.groups
            return torch.mkldnn_convolution(input, self.weight, self.bias, *settings)
        if min(input.shape[2:]) < _MIN_BFLOAT_SIDE:
            # In bfloat16, oneDNN's gradient for so thin a volume strays outside its buffers.
            with torch.autocast("cpu", enabled=False):
                return self.forward(input.float()).bfloat16()
        return super().forward(input)


def convolution(before: int, after: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        Conv3d(before, after, 3, stride, 1, bias=False), nn.BatchNorm3d(after), nn.ReLU(inplace=True)
    )
