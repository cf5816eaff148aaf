"""The former name of `numbered`, until its callers have moved."""

from .numbered import Concatenation as Concatenation
from .numbered import Records

RandomAccess = Records
