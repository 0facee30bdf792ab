"""The benchmark of JPEG decoding. It needs Pillow, and torchvision for the peers."""
