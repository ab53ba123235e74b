"""What the contract suite needs of PyTorch."""

import copy
from itertools import pairwise

import torch
from torch import nn

from spark_dl_ml import Callback, TorchEstimator, TorchModel

NAME = "torch"
Estimator, Model = TorchEstimator, TorchModel
WEIGHTS_FILE = "weights.safetensors"

# For logits unless the name says otherwise.
LOSSES = {
    "classes": "cross_entropy",
    "one_hot": "cross_entropy",
    "binary": "bce_with_logits",
    "binary_probabilities": "bce",
    "mse": "mse",
}


def mlp(*sizes, batch_norm=False, last=None, dropout=0.0, seed=0):
    if seed is not None:
        torch.manual_seed(seed)
    layers = []
    for inputs, outputs in pairwise(sizes[:-1]):
        layers += [nn.Linear(inputs, outputs), *[nn.BatchNorm1d(outputs)] * batch_norm, nn.Tanh()]
        layers += [nn.Dropout(dropout)] if dropout else []
    ending = {None: [], "softmax": [nn.Softmax(1)], "sigmoid": [nn.Sigmoid()]}[last]
    return nn.Sequential(*layers, nn.Linear(*sizes[-2:]), *ending)


class _TwoHeads(nn.Module):
    def __init__(self, keys):
        super().__init__()
        self.keys, self.first, self.second = keys, nn.Linear(4, 3), nn.Linear(4, 1)

    def forward(self, x):
        outputs = self.first(x), self.second(x)
        return dict(zip(self.keys, outputs, strict=True)) if self.keys else outputs


def two_heads(keys=None):
    """From 4 values to 3 and to 1."""
    torch.manual_seed(0)
    return _TwoHeads(keys)


class _Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items, self.out = nn.Embedding(7, 2), nn.Embedding(5, 2), nn.Linear(6, 1)

    def forward(self, user, item, floats):
        return self.out(torch.cat([self.users(user % 7)[:, 0], self.items(item)[:, 0], floats], 1))


def recommender():
    """Takes a user id of any size, an item id below 5, and two floats."""
    torch.manual_seed(0)
    return _Recommender()


class _Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(5, 1)

    def forward(self, ids, mask):
        return (self.words(ids) * mask[..., None]).sum(1)


def bag():
    """Takes `ids` below 5 and their `mask`, of any length."""
    torch.manual_seed(0)
    return _Bag()


class _Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = nn.Parameter(torch.ones(1))

    def forward(self, x):
        return x * self.factor


def scale(*shape):
    """Returns its input, until it is trained."""
    return _Scale()


def weights(network):
    return [value.detach().numpy() for value in network.state_dict().values()]


def predict(network, *inputs):
    with torch.no_grad():
        output = copy.deepcopy(network).eval()(*map(torch.as_tensor, inputs))
    if isinstance(output, torch.Tensor):
        return output.numpy()
    return [each.numpy() for each in (output.values() if isinstance(output, dict) else output)]


_PLAIN_LOSSES = {
    "classes": lambda output, y, **how: nn.functional.cross_entropy(output, y.long(), **how),
    "one_hot": nn.functional.cross_entropy,
    "binary": nn.functional.binary_cross_entropy_with_logits,
    "binary_probabilities": nn.functional.binary_cross_entropy,
    "mse": nn.functional.mse_loss,
}


def train_plainly(
    network, x, y, *, rate, epochs, batch=None, weight=None, clip=None, loss="classes", momentum=0.0
):
    """SGD in one process, with the rows in order. Returns the weights."""
    network = copy.deepcopy(network)
    optimizer = torch.optim.SGD(network.parameters(), rate, momentum)
    x, y = torch.as_tensor(x), torch.as_tensor(y).float()
    weight = torch.ones(len(x)) if weight is None else torch.as_tensor(weight).float()
    for _ in range(epochs):
        for rows in torch.arange(len(x)).split(batch or len(x)):
            optimizer.zero_grad()
            losses = _PLAIN_LOSSES[loss](network(x[rows]), y[rows], reduction="none")
            losses = losses.reshape(len(rows), -1).mean(1)
            ((losses * weight[rows]).sum() / weight[rows].sum().clamp(1e-30)).backward()
            if clip:
                nn.utils.clip_grad_norm_(network.parameters(), clip)
            optimizer.step()
    return weights(network)


def mean_of_weighted(losses, weight):
    return (losses * weight).sum() / weight.sum()


class _AfterEpoch(Callback):
    def __init__(self, action):
        self.action = action

    def onEpochEnd(self, state):
        rate = state.optimizer.param_groups[0]["lr"]
        if self.action(rank=state.rank, epoch=state.history[-1]["epoch"], rate=rate):
            state.stop()


def after_epoch(action):
    """A callback for `action(rank=, epoch=, rate=)`, which stops training by returning True."""
    return _AfterEpoch(action)


class _BeforeStep(Callback):
    def __init__(self, action):
        self.action, self.steps = action, 0

    def onTrainBegin(self, state):
        def hook(*_):
            if state.model.training:
                self.steps += 1
                self.action(rank=state.rank, steps=self.steps)

        self.hook = state.model.register_forward_pre_hook(hook)

    def onTrainEnd(self, state):
        self.hook.remove()


def before_step(action):
    """A callback for `action(rank=, steps=)`. It counts the steps since training last started."""
    return _BeforeStep(action)


def constant_metric():
    from torchmetrics import Metric

    class Constant(Metric):
        def update(self, output, label, sample_weight=None):
            pass

        def compute(self):
            return torch.ones(())

    return Constant()


ALWAYS_ON_A_PLATEAU = {"factor": 0.5, "patience": 0, "threshold": 10, "threshold_mode": "abs"}


def with_code_by_value(seed):
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    torch.manual_seed(seed)
    return Doubled(4, 3)


def in_float64():
    return mlp(4, 3).double()


class _Cramped(nn.Linear):
    def forward(self, x):
        if len(x) > self.rows:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return super().forward(x)


def with_memory_for(rows):
    network = _Cramped(4, 3)
    network.rows = rows
    return network


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


def class_weighted(by_class):
    """A loss with a tensor in its closure."""
    by_class = torch.tensor(by_class)

    def loss(output, label):
        label = label.long().flatten()
        return nn.functional.cross_entropy(output, label, by_class, reduction="none")

    return loss


def linear_then(inputs, outputs, function):
    """One layer, and then `function(ops, x)`, which may use what torch and `keras.ops` share."""

    class Then(nn.Linear):
        def forward(self, x):
            return function(torch, super().forward(x))

    torch.manual_seed(0)
    return Then(inputs, outputs)


def loss_of(function):
    """From `function(ops, output, label)`."""
    return lambda output, label: function(torch, output, label)


def share_right(name="Hits"):
    """Accuracy, as a metric that does not say which way is better."""
    from torchmetrics import MeanMetric

    def update(self, output, label):
        MeanMetric.update(self, (output.argmax(1) == label).float())

    return type(name, (MeanMetric,), {"update": update})()


def for_four_rows():
    return linear_then(4, 3, lambda _, x: x.view(4, -1))


def per_token():
    """Takes `ids` below 5 and their `mask`, and gives two values for each id."""

    class PerToken(nn.Embedding):
        def forward(self, ids, mask):
            return super().forward(ids)

    torch.manual_seed(0)
    return PerToken(5, 2)


def with_frozen_first_layer(frozen_seed, seed):
    frozen = mlp(4, 8, seed=frozen_seed).requires_grad_(False)
    return nn.Sequential(frozen, mlp(8, 8, 3, batch_norm=True, seed=seed))


def normalizing(mean):
    class Normalize(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.full([4], mean))

        def forward(self, x):
            return x - self.mean

    return nn.Sequential(Normalize(), mlp(4, 3))


def sgd(momentum):
    return torch.optim.SGD(mlp(4, 3).parameters(), 0.1, momentum)


Hooks = Callback
WRONG_HOOK = ("on_epoch_end", "onEpochEnd")
RATE_ARGUMENT = "lr"


def constant_schedule(optimizer, rate):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: rate / optimizer.defaults["lr"])


def noise():
    return lambda x: x + torch.randn_like(x)


def with_a_named_layer():
    """From 4 values to 3. Returns it, the name of its first layer, and that layer."""
    network = nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Linear(8, 3))
    return network, "0", network[0]


class Joined(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, left, right):
        return self.inner(torch.cat([left, right], 1))


class _ForATable(nn.Module):
    def __init__(self, width, size, outputs):
        super().__init__()
        self.dense, self.effects = mlp(width, 16, outputs), nn.Embedding(size, outputs)

    def forward(self, numbers, categories):
        return self.dense(numbers) + self.effects(categories[:, 0])


for_a_table = _ForATable
