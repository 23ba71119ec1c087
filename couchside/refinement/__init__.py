"""Registration-guided refinement: a U-Net corrects one propagated structure at a time."""
