"""A data set in Petastorm's own format. `fixtures/petastorm_dataset` is what `write` leaves."""

import numpy as np


def rows():
    random = np.random.default_rng(0)
    return [
        {
            "matrix": random.normal(size=(2, 2)).astype(np.float32),
            "packed": random.integers(0, 9, 3),
            "picture": random.integers(0, 256, (2, 3, 3), np.uint8),
            "deep": random.integers(0, 60_000, (2, 2), np.uint16),
            "ragged": np.arange(number % 3, dtype=np.int32),
            "label": np.int32(number),
        }
        for number in range(7)
    ]


def write(spark, folder):
    from petastorm import codecs
    from petastorm.etl.dataset_metadata import materialize_dataset
    from petastorm.unischema import Unischema, UnischemaField, dict_to_spark_row
    from pyspark.sql.types import IntegerType

    fields = [
        UnischemaField("matrix", np.float32, (2, 2), codecs.NdarrayCodec()),
        UnischemaField("packed", np.int64, (3,), codecs.CompressedNdarrayCodec()),
        UnischemaField("picture", np.uint8, (2, 3, 3), codecs.CompressedImageCodec("png")),
        UnischemaField("deep", np.uint16, (2, 2), codecs.CompressedImageCodec("png")),
        UnischemaField("ragged", np.int32, (None,), codecs.NdarrayCodec()),
        UnischemaField("label", np.int32, (), codecs.ScalarCodec(IntegerType())),
    ]
    schema = Unischema("Things", fields)
    encoded = [dict_to_spark_row(schema, row) for row in rows()]
    with materialize_dataset(spark, f"file://{folder}", schema):
        spark.createDataFrame(encoded, schema.as_spark_schema()).write.parquet(str(folder))
