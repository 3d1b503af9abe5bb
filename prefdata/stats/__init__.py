"""Intervals, resampling and fits."""
