"""Shim for tools that still call setup.py. The settings are in pyproject.toml."""

from setuptools import setup

setup()
