"""Surfaces for a boundary-element model (BEM) of the head."""
