"""From face crops, photos and videos to predictions."""
