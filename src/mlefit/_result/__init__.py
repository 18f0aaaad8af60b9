"""What a fit found, as plain values."""
