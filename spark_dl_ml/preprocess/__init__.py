"""Ready-made values for the `preprocess` Param, and their base class.

Each helper but `EncodeTable` takes the dict of a single column, so it can be the Param itself, or
that column's values, so it can be part of a function of yours.
"""

from spark_dl_ml._data.encode_table import EncodeTable
from spark_dl_ml._data.preprocessing import Preprocessor
from spark_dl_ml.preprocess._images import DecodeImages, ProcessImages
from spark_dl_ml.preprocess._pipelines import Entities, Speech
from spark_dl_ml.preprocess._prompts import Prompts
from spark_dl_ml.preprocess._sequences import PadSequences
from spark_dl_ml.preprocess._text import Tokenize

__all__ = [
    "DecodeImages",
    "EncodeTable",
    "Entities",
    "PadSequences",
    "Preprocessor",
    "ProcessImages",
    "Prompts",
    "Speech",
    "Tokenize",
]
