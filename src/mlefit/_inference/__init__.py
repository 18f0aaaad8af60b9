"""What can be learnt from a fit: intervals, tests, resampling, predictions and checks."""
