"""All that the library does with torch. A program that makes no tensor does not import torch.

`dataset.py`, `node.py` and `augmenting.py` subclass torch's or torchdata's classes, so they are imported where they are
first needed. The other modules may be imported anywhere.
"""
