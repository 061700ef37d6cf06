"""The challenge's score, AU thresholds and submissions. Needs only NumPy."""
