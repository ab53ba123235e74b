"""Gradient descent on a linear model, as users write it. Each function returns the weights."""

import numpy as np

X = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)
Y = X @ np.float32([[1], [2], [3]])
RATE = 0.1


def by_hand(steps):
    weights = np.zeros((3, 1))
    for _ in range(steps):
        weights -= RATE * 2 * X.T @ (X @ weights - Y) / len(X)
    return weights.ravel()


def _linear():
    from torch import nn

    layer = nn.Linear(3, 1, bias=False)
    nn.init.zeros_(layer.weight)
    return layer


def ddp(steps):
    import torch
    from torch import distributed

    distributed.init_process_group("gloo")
    mine = slice(distributed.get_rank(), None, distributed.get_world_size())
    network = torch.nn.parallel.DistributedDataParallel(_linear())
    optimizer = torch.optim.SGD(network.parameters(), RATE)
    for _ in range(steps):
        optimizer.zero_grad()
        (network(torch.tensor(X[mine])) - torch.tensor(Y[mine])).square().mean().backward()
        optimizer.step()
    weights = network.module.weight.detach().numpy().ravel()
    # If DDP outlives the group, it destroys that while it holds the GIL, and may deadlock.
    del network
    distributed.destroy_process_group()
    return weights


def lightning(steps):
    import lightning
    import torch

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = _linear()

        def training_step(self, batch):
            return (self.layer(batch[0]) - batch[1]).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), RATE)

    module, rows = Module(), torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    trainer = lightning.Trainer(
        accelerator="cpu", strategy="ddp", devices=1, num_nodes=2, max_epochs=steps, barebones=True
    )
    trainer.fit(module, torch.utils.data.DataLoader(rows, batch_size=4))
    return module.layer.weight.detach().numpy().ravel()


def mirrored(steps):
    import tensorflow as tf

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    mine = slice(strategy.cluster_resolver.task_id, None, strategy.num_replicas_in_sync)
    with strategy.scope():
        weights = tf.Variable(tf.zeros((3, 1)))

    def gradient():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(tf.matmul(X[mine], weights) - Y[mine]))
        return tape.gradient(loss, weights)

    for _ in range(steps):
        weights.assign_sub(RATE * strategy.reduce("mean", strategy.run(gradient), axis=None))
    return weights.numpy().ravel()


def ddp_on_batches(batches, epochs):
    """Also returns each epoch's ids, batch by batch."""
    import torch
    from torch import distributed

    distributed.init_process_group("gloo")
    network, seen = torch.nn.parallel.DistributedDataParallel(_linear()), []
    optimizer = torch.optim.SGD(network.parameters(), RATE)
    for _ in range(epochs):
        seen.append([])
        for batch in batches:
            optimizer.zero_grad()
            (network(batch["x"])[:, 0] - batch["y"]).square().mean().backward()
            optimizer.step()
            seen[-1].append(batch["id"].tolist())
            assert batch["name"] == list(map(str, seen[-1][-1]))
    weights = network.module.weight.detach().numpy().ravel()
    del network
    distributed.destroy_process_group()
    return weights, seen


def hugging_face(batches, network, folder):
    from transformers import Trainer, TrainingArguments

    plain = {"optim": "sgd", "lr_scheduler_type": "constant", "max_grad_norm": 0, "use_cpu": True}
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True}
    arguments = TrainingArguments(folder, learning_rate=0.1, num_train_epochs=2, **plain, **quiet)
    trainer = Trainer(network, arguments)
    trainer.get_train_dataloader = lambda: batches
    trainer.train()
    return [each.numpy() for each in network.state_dict().values()]
