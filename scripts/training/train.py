from tinygrad import Context, Tensor, TinyJit, nn
from tinygrad.nn.onnx import OnnxRunner


def batch_norm(x, scale, bias, mean, variance, epsilon=1e-5, momentum=0.9, **_):
    axes = (0, *range(2, x.ndim))
    own_mean, own_variance = x.mean(axes), x.var(axes, correction=0)
    mean.assign(mean.lerp(own_mean.detach(), 1 - momentum))
    variance.assign(variance.lerp(own_variance.detach(), 1 - momentum))
    return x.batchnorm(scale, bias, own_mean, (own_variance + epsilon).rsqrt())


def train(path, tensors, batches, rate=0.05, decay=1e-4):
    net, live = OnnxRunner(path), {name: Tensor(each.values).realize() for name, each in tensors.items()}
    net.graph_values.update(live)
    if any(each.is_statistic for each in tensors.values()):
        net.onnx_ops = {**net.onnx_ops, "BatchNormalization": batch_norm}
    optimizer = nn.optim.SGD([live[name] for name in live if not tensors[name].is_statistic], rate, momentum=0.9)

    @TinyJit
    def step(x, labels):
        optimizer.zero_grad()
        loss = net(dict.fromkeys(net.graph_inputs, x))[net.graph_outputs[0]].sparse_categorical_crossentropy(labels)
        (loss + decay / 2 * sum(live[name].square().sum() for name in live if tensors[name].decays)).backward()
        return loss.realize(*optimizer.schedule_step(), *live.values())

    with Context(TRAINING=1):
        losses = [step(Tensor(x), Tensor(labels)).item() for x, labels in batches]
    return {name: tensor.numpy() for name, tensor in live.items()}, losses
