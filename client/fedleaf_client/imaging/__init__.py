"""From pixels to pixels: filters, segmentation, augmentation and overlays."""
