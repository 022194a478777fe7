"""Which layers train in train mode. `from_pretrained` and PEFT hand their models over in eval mode."""

from collections.abc import Iterator

from torch import nn


def set_train_mode(model: nn.Module) -> None:
    """A part that has trainable parameters trains. A frozen part, or a lone norm layer, keeps its mode."""
    waking = [part for part in _parts_in_eval_mode(model) if trains(part) and not _is_norm(part)]
    if not waking and model.training:
        return
    kept = [part for part in _parts_in_eval_mode(model) if part not in waking and part is not model]
    kept += [frozen for part in waking for frozen in _frozen_backbone(part)]
    modes = {layer: layer.training for part in kept for layer in part.modules()}
    # From the top, so that a model's own train() has the last word on what it keeps in eval mode.
    model.train()
    for layer, training in modes.items():
        layer.training = training


def frozen_parts(model: nn.Module) -> list[nn.Module]:
    """Those that are in eval mode only for as long as they are frozen."""
    weighted = (part for part in _parts_in_eval_mode(model) if next(part.parameters(), None) is not None)
    return [part for part in weighted if not (trains(part) or _is_norm(part))]


def _parts_in_eval_mode(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost ones."""
    if not module.training:
        yield module
    else:
        for child in module.children():
            yield from _parts_in_eval_mode(child)


def _frozen_backbone(part: nn.Module) -> list[nn.Module]:
    """Its frozen children, if the others train whole. Around adapters, frozen layers need their dropout."""
    weighted = [child for child in part.children() if next(child.parameters(), None) is not None]
    frozen = [child for child in weighted if not trains(child)]
    others = (one for child in weighted if child not in frozen for one in child.parameters())
    return frozen if all(one.requires_grad for one in others) else []


def trains(module: nn.Module) -> bool:
    return any(one.requires_grad for one in module.parameters())


def _is_norm(layer: nn.Module) -> bool:
    # By name, as the norm layers of other libraries need have no parent in common with torch's.
    is_single = not any(next(child.parameters(), None) is not None for child in layer.children())
    return is_single and any("Norm" in kind.__name__ for kind in type(layer).__mro__)
