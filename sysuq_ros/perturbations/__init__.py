"""Perturbations of images and of model weights. A new image perturbation is a function and an entry in registry.py."""
