from contextlib import contextmanager

from pyspark.sql import SparkSession

from tests.deployed.hosts import QUICK_JAVA

QUIET = {
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.sql.shuffle.partitions": "2",
    "spark.driver.extraJavaOptions": QUICK_JAVA,
    "spark.executor.extraJavaOptions": QUICK_JAVA,
}


@contextmanager
def session(settings):
    spark = SparkSession.builder.config(map=QUIET | settings).getOrCreate()
    try:
        yield spark
    finally:
        # The first session's settings are the JVM's properties, which later ones would inherit.
        for name in settings:
            spark._jvm.System.clearProperty(name)
        spark.stop()
