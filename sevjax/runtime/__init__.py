"""Runs networks on the available devices and hosts: sharding, compilation and sampling."""
