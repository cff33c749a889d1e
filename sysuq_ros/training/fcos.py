"""A small FCOS (Tian et al., 2019): a feature pyramid with classification, box and centerness heads.

To support objects smaller than a cell, a box is regressed as an offset and a size, so that a cell can predict a box
that does not contain it, and centerness is measured in the box grown by one stride. The classification loss is
cross-entropy: under the focal loss, background scores about 0.2, which overwhelms trackers that accumulate scores as
evidence. Exported weights are named after the attributes of the modules.
"""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

STRIDES = (4, 8, 16, 32)
MAX_BOX_SIDES_PX = (32.0, 80.0, 192.0, math.inf)  # of the boxes that are assigned to each pyramid level
BACKBONE_CHANNELS = (16, 16, 32, 48, 64)
PYRAMID_CHANNELS = 32
CENTER_SAMPLING_RADIUS = 1.5  # in strides

# Boxes (batch x 4 x cell, as center and size), centerness logits, class logits, and the grid ((x, y, stride) x cell).
FcosOutputs = tuple[Tensor, Tensor, Tensor, Tensor]


def _build_conv_block(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1, groups: int = 1
) -> nn.Sequential:
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


class Fcos(nn.Module):
    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.stem = _build_conv_block(3, BACKBONE_CHANNELS[0], stride=2)
        self.stages = nn.ModuleList(
            nn.Sequential(
                _build_conv_block(in_channels, out_channels, stride=2), _build_conv_block(out_channels, out_channels)
            )
            for in_channels, out_channels in pairwise(BACKBONE_CHANNELS)
        )
        self.laterals = nn.ModuleList(nn.Conv2d(channels, PYRAMID_CHANNELS, 1) for channels in BACKBONE_CHANNELS[1:])
        self.towers = nn.ModuleList(
            nn.Sequential(
                _build_conv_block(PYRAMID_CHANNELS, PYRAMID_CHANNELS, groups=PYRAMID_CHANNELS),
                _build_conv_block(PYRAMID_CHANNELS, PYRAMID_CHANNELS, 1),
            )
            for _ in STRIDES
        )
        self.heads = nn.Conv2d(PYRAMID_CHANNELS, 4 + 1 + class_count, 1)  # box, centerness, classes; for all levels
        assert self.heads.bias is not None
        nn.init.normal_(self.heads.weight, std=0.01)
        self.heads.bias.data = torch.tensor([0, 0, 1, 1, 0] + [-math.log(99)] * class_count)  # a class prior of 0.01

    def forward(self, image: Tensor) -> FcosOutputs:
        feature_maps = []
        x = self.stem(image)
        for stage in self.stages:
            x = stage(x)
            feature_maps.append(x)
        level_outputs = []
        level_grids = []
        top_down = None
        for level in reversed(range(len(STRIDES))):
            lateral = self.laterals[level](feature_maps[level])
            top_down = lateral if top_down is None else lateral + functional.interpolate(top_down, scale_factor=2)
            level_outputs.append(self.heads(self.towers[level](top_down)).flatten(2))
            rows, columns = torch.meshgrid(
                torch.arange(lateral.shape[2]), torch.arange(lateral.shape[3]), indexing="ij"
            )
            unit_grid = torch.stack((columns + 0.5, rows + 0.5, torch.ones_like(rows))).flatten(1)
            level_grids.append(STRIDES[level] * unit_grid)
        outputs = torch.cat(level_outputs, 2).float()
        grid = torch.cat(level_grids, 1)
        boxes = torch.cat((grid[:2] + outputs[:, :2] * grid[2], outputs[:, 2:4].clamp(max=6).exp() * grid[2]), 1)
        return boxes, outputs[:, 4], outputs[:, 5:], grid


class DenseFcos(nn.Module):
    """An Fcos with the output layout `fcos_dense`. A score is sqrt(class probability * centerness)."""

    def __init__(self, network: Fcos) -> None:
        super().__init__()
        self.network = network

    def forward(self, image: Tensor) -> Tensor:
        boxes, centerness_logits, class_logits, _ = self.network(image)
        return torch.cat((boxes, (class_logits.sigmoid() * centerness_logits.sigmoid()[:, None]).sqrt()), 1)


def compute_fcos_loss(outputs: FcosOutputs, corners: Tensor, labels: Tensor) -> Tensor:
    """Return the sum of the classification, centerness and GIoU losses.

    `corners` is batch x box x 4, padded with empty boxes. A negative entry of `labels` marks an ignore region.
    """
    boxes, centerness_logits, class_logits, grid = outputs
    cell_centers = grid[:2].T
    strides = grid[2]
    centers = (corners[..., :2] + corners[..., 2:]) / 2
    sizes = corners[..., 2:] - corners[..., :2]
    offsets = (cell_centers - centers[:, :, None]).abs()  # batch x box x cell x 2
    half_sizes = sizes[:, :, None] / 2
    is_inside = (offsets <= torch.maximum(half_sizes, strides[:, None] / 2)).all(-1) & (sizes.amin(-1) > 0)[..., None]
    box_strides = torch.tensor(STRIDES)[torch.bucketize(sizes.amax(-1), torch.tensor(MAX_BOX_SIDES_PX))]
    is_candidate = (
        is_inside
        & (offsets.amax(-1) <= CENTER_SAMPLING_RADIUS * strides)
        & (box_strides[..., None] == strides)
        & (labels >= 0)[..., None]
    )
    # Each cell is assigned to its smallest candidate box.
    assigned_areas, assigned_boxes = torch.where(is_candidate, sizes.prod(-1)[..., None], math.inf).min(1)
    is_positive = assigned_areas.isfinite()
    is_ignored = (is_inside & (labels < 0)[..., None]).any(1) & ~is_positive
    image_index, cell_index = is_positive.nonzero(as_tuple=True)
    box_index = assigned_boxes[image_index, cell_index]

    class_targets = torch.zeros_like(class_logits)
    class_targets[image_index, labels[image_index, box_index], cell_index] = 1
    class_losses = functional.binary_cross_entropy_with_logits(class_logits, class_targets, reduction="none")
    class_losses = class_losses * ~is_ignored[:, None]

    grown_half_sizes = half_sizes[image_index, box_index, 0] + strides[cell_index, None]
    center_offsets = offsets[image_index, box_index, cell_index]
    centerness = ((grown_half_sizes - center_offsets) / (grown_half_sizes + center_offsets)).prod(-1).sqrt()
    centerness_loss = functional.binary_cross_entropy_with_logits(
        centerness_logits[image_index, cell_index], centerness, reduction="sum"
    )
    box_losses = (1 - _compute_giou(boxes[image_index, :, cell_index], corners[image_index, box_index])) * centerness
    score_loss = (class_losses.sum() + centerness_loss) / max(len(cell_index), 1)
    return score_loss + box_losses.sum() / centerness.sum().clamp(min=1e-6)


def _compute_giou(boxes: Tensor, corners: Tensor) -> Tensor:
    """Return the generalized IoU of each of `boxes` (center and size) with the same row of `corners`."""
    top_left = boxes[:, :2] - boxes[:, 2:] / 2
    bottom_right = boxes[:, :2] + boxes[:, 2:] / 2
    overlap_sizes = torch.minimum(bottom_right, corners[:, 2:]) - torch.maximum(top_left, corners[:, :2])
    intersection = overlap_sizes.clamp(min=0).prod(1)
    union = boxes[:, 2:].prod(1) + (corners[:, 2:] - corners[:, :2]).prod(1) - intersection
    enclosure = (torch.maximum(bottom_right, corners[:, 2:]) - torch.minimum(top_left, corners[:, :2])).prod(1)
    return intersection / union - (enclosure - union) / enclosure
