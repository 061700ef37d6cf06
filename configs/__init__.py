"""Ready-made configs. Each ships in the package and can be named, as in --config=demo."""
