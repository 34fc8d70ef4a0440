"""The independent count: PyTorch's own formulas, on every operator of every step but the first.

Attention is counted over its whole square. Recomputation and the optimizer's products are left out.
"""

import contextlib
import math

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import conv_flop_count, flop_registry

from workloads import Setting

aten = torch.ops.aten


def attention(query, key, value, *_):
    return 2 * math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])


def convolution_backward(gradient, inputs, weight, *rest):
    return conv_flop_count(inputs.shape, weight.shape, gradient.shape, rest[4]) * (rest[-1][0] + rest[-1][1])


# PyTorch has no formula for attention on a CPU, and forgets the groups of a convolution's gradient.
CORRECTED = {
    aten._scaled_dot_product_flash_attention_for_cpu: attention,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda _, *rest: 2 * attention(*rest),
    aten.convolution_backward: convolution_backward,
}


class Counter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.flops, self.steps, self.is_updating = 0, 0, False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        output, family = operator(*args, **(kwargs or {})), operator.overloadpacket
        is_recomputing = torch._C._current_graph_task_id() != -1 and torch.is_grad_enabled() and not Setting.twice
        if self.steps and not self.is_updating and not is_recomputing:
            if family in CORRECTED:
                self.flops += CORRECTED[family](*args)
            elif family in flop_registry:
                self.flops += flop_registry[family](*args, **(kwargs or {}), out_val=output)
        return output

    def after_step(self):
        self.steps += 1

    @contextlib.contextmanager
    def updating(self):
        self.is_updating = True
        yield
        self.is_updating = False


def count(case):
    counter = Counter()
    Setting.is_counted, Setting.after_step, Setting.updating = True, counter.after_step, counter.updating
    torch.backends.mkldnn.enabled = False  # or a recurrent layer is one operator without a formula
    with counter:
        case()
    return counter.flops
