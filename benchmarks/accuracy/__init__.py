"""Accuracy on real scans."""
