"""From labelled videos and photos to a data folder."""
