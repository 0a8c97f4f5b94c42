"""The tools for a notebook: reports, plots, comparisons, calibration and tuning."""
