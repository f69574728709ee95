"""Small classic choice data sets, shipped with the package.

>>> import choiceformula as cf
>>> cf.datasets.load("modecanada").shape
(15520, 11)
"""

from choiceformula.datasets._access import describe, load, names

__all__ = ["describe", "load", "names"]
