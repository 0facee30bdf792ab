"""Stored pickles of a `SequenceLayout` look for it in this module."""

from torchkeel.attention._parallel.layout import SequenceLayout as SequenceLayout
