"""The implementations of `sevjax.score`, `sevjax.compare` and `write_page`."""
