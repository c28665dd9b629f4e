"""Lazy tensors, and the layout-free checkpoint that is made of them."""
