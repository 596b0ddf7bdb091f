"""The windows of long rows, made inside an exported graph."""

import torch
from torch import Tensor

from wcacl_fast.data.examples import Window


def padded_windows(mask: Tensor, window: Window) -> tuple[Tensor, Tensor, Tensor]:
    """`Window.places` for rows [B, L] that are padded on the right, each in as many windows as L needs, K.

    Gives the tokens' places and their mask, [K, B, at most the window's size], and [K, B, 1] whether a row
    needs that window. The others repeat its last. Where L fits one window, the places change nothing.
    """
    length = mask.shape[1]
    most = torch.sym_max((length + window.room - 1 - window.frame) // window.room, 1)
    numbers = torch.arange(most, device=mask.device)[:, None, None]
    places = torch.arange(torch.sym_min(length, window.size), device=mask.device)
    text = mask.sum(1, keepdim=True) - window.frame
    counts = ((text + window.room - 1) // window.room).clamp(min=1)
    taken = torch.minimum(numbers, counts - 1)
    start = text * taken // counts
    width = text * (taken + 1) // counts - start
    shifts = torch.where(places < window.lead + width, start, text - width) * (places >= window.lead)
    real = places < window.frame + width
    return (places + shifts).clamp(max=length - 1), real.to(mask.dtype), numbers < counts
