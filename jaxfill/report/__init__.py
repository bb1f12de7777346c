"""Offline HTML pages of readings and run folders."""
