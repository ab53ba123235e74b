"""Puts the names of our Params, in an error or a warning, back into Horovod's keywords."""

import re

_KEYWORDS = {
    "accumulationSteps": "backward_passes_per_step",
    "batchSize": "batch_size",
    "checkpointPath": "store",
    "customObjects": "custom_objects",
    "earlyStoppingMetric": "checkpoint_callback's monitor",
    "earlyStoppingPatience": "checkpoint_callback",
    "featuresCol": "feature_cols",
    "featuresCols": "feature_cols",
    "gradientCompression": "gradient_compression",
    "inputShapes": "input_shapes",
    "labelCol": "label_cols",
    "labelCols": "label_cols",
    "learningRate": "the learning rate",
    "lossWeights": "loss_weights",
    "networkInterface": "nics",
    "numWorkers": "num_proc",
    "preprocess": "transformation_fn",
    "stepsPerEpoch": "train_steps_per_epoch",
    "storageOptions": "storage_options",
    "storePath": "store",
    "trainStep": "train_minibatch_fn",
    "trainerParams": "trainer_args",
    "validationFraction": "validation",
    "validationIndicatorCol": "validation",
    "weightCol": "sample_weight_col",
}
# Advice about Params that Horovod has no keyword for.
_DROPPED = re.compile(
    r", or set handleInvalid to 'skip' or 'keep'| and inputTypes| or inferenceBatchSize"
    r"|, as does classWeight| or validationIndicatorCol"
    r"|,? (set|and) maxGradNorm|optimizerParams(,| and) "
    r"|, as preprocess=PadSequences\(\) does|\nIf it takes no label, set labelCol to ''\."
)
_NAMES = re.compile(rf"(?<![\w'\"./])({'|'.join(_KEYWORDS)})(?![\w/])")


def in_horovods_words(text: str) -> str:
    return _NAMES.sub(lambda found: _KEYWORDS[found[0]], _DROPPED.sub("", text))
