"""Horovod's keywords, for editors and type checkers. A test keeps them complete."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from spark_dl_ml.horovod._backend import SparkBackend
from spark_dl_ml.horovod._stores import Store


class HorovodKeywords(TypedDict, total=False):
    num_proc: int | None
    backend: SparkBackend | None
    store: Store | None
    model: Any
    optimizer: Any
    loss: Any
    loss_weights: Sequence[float] | None
    metrics: Any
    callbacks: Any
    feature_cols: Sequence[str]
    label_cols: Sequence[str]
    label_shapes: Sequence[Sequence[int]] | None
    sample_weight_col: str | None
    validation: str | float | None
    batch_size: int
    epochs: int
    backward_passes_per_step: int
    shuffle: bool
    random_seed: int | None
    run_id: str | None
    use_gpu: bool
    verbose: int
    val_batch_size: Any
    shuffle_buffer_size: Any
    partitions_per_process: Any
    train_reader_num_workers: Any
    val_reader_num_workers: Any
    reader_pool_type: Any
    inmemory_cache_all: Any
    compress_sparse_cols: Any
    data_module: Any
    continuous_cols: Any
    categorical_cols: Any
    gradient_compression: Any
    mp_start_method: Any
    train_steps_per_epoch: Any
    validation_steps_per_epoch: Any
    transformation_fn: Any
    transformation_edit_fields: Any
    transformation_removed_fields: Any


class HorovodTorchKeywords(HorovodKeywords, total=False):
    input_shapes: Sequence[Sequence[int]]
    loss_constructors: Any
    train_minibatch_fn: Any


class HorovodLightningKeywords(HorovodTorchKeywords, total=False):
    trainer_args: Mapping[str, Any] | None
    logger: Any
    log_every_n_steps: int
    profiler: Any
    num_gpus: int | None
    terminate_on_nan: bool
    loader_num_epochs: Any
    debug_data_loader: Any
    train_async_data_loader_queue_size: Any
    val_async_data_loader_queue_size: Any


class HorovodKerasKeywords(HorovodKeywords, total=False):
    custom_objects: Mapping[str, Any] | None
    checkpoint_callback: Any
    backend_env: Any
