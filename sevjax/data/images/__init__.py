"""Image decoders and the cache of decoded images."""
